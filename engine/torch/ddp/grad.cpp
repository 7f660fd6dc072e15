#include "torch/ddp/grad.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <brigade/error.h>

#include <utility>

#include "torch/ddp/leased.h"

namespace brigade::ddp {

// The engine may be reading a gradient that was handed over, so what comes late must go elsewhere:
// into a tensor of its own, or, where the script could tell, into a copy of the whole.
void Grad::before_accumulation() {
  if (!accumulated_) made_by_backward_ = !parameter.grad().defined();
  if (!handed_over() || std::exchange(has_late_part_, true)) return;
  if (!baseline_.defined()) {
    parameter.tensor.mutable_grad().reset();
  } else if (baseline_.is_same(parameter.grad())) {
    parameter.tensor.mutable_grad() = handed_ = baseline_.clone();
  }
}

void Grad::after_accumulation(const at::Tensor& part, bool part_was_seen) {
  ++parts_;
  if (!part.defined() || !parameter.tensor.requires_grad()) return;
  accumulated_ = true;
  // Where it can, autograd makes the first part the gradient.
  seen_by_hook_ |= part_was_seen && parameter.has_dense_grad() && is_plain(part) &&
                   parameter.grad().is_alias_of(part);
}

Gradient Grad::hand_over(SlotRef slot, bool visible, bool shared) {
  const at::Tensor& gradient = parameter.grad();
  parameter.require_averageable();
  if (!is_plain(gradient)) {
    throw UsageError(cat("the gradient of ", parameter.name,
                         " is neither a plain dense tensor nor ",
                         "a sparse COO one, so brigade cannot average it."));
  }
  if (gradient.sizes() != parameter.sizes || gradient.device() != parameter.device) {
    throw UsageError(cat("the gradient of ", parameter.name, " has shape ", gradient.sizes(),
                         " on ", gradient.device(),
                         ", but in the forward pass the parameter had shape ",
                         c10::IntArrayRef(parameter.sizes), " on ", parameter.device, "."));
  }
  // The engine gets a copy of what the script could still write to. It also gets one of a visible
  // gradient that lives in its slot, which would otherwise change under the script's eyes.
  const bool has_older_views = !made_by_backward_ && gradient.storage().use_count() > 1;
  const bool exposed =
      visible && (seen_by_hook_ || has_older_views || internals::was_seen(gradient) ||
                  gradient.const_data_ptr() == slot.address());
  const bool direct = !exposed && !shared && fits_slot(gradient);
  const at::Tensor source = direct ? gradient : slot_shaped_copy(gradient);
  handed_ = gradient;
  source_ = source.storage();
  if (visible) baseline_ = source;
  return describe(source);
}

std::optional<Gradient> Grad::late_part() {
  if (!has_late_part_ || !parameter.grad().defined()) return std::nullopt;
  late_ = slot_shaped_copy(parameter.grad());
  if (baseline_.defined()) late_.sub_(baseline_.detach());
  return describe(late_);
}

void Grad::try_swap(SlotRef slot, std::uint64_t round) {
  if (!source_ || !source_.is_alias_of(handed_.storage())) return;
  // A gradient that the script zeroed in place is in its slot since an earlier round.
  if (handed_.data_ptr() != slot.address()) {
    if (!made_by_backward_ || seen_by_hook_ || internals::was_seen(handed_)) return;
    // Only the gradient and `source_` may refer to the storage, and the gradient must be all of it.
    // One that cannot be resized belongs to NumPy, a file or another process.
    if (source_.use_count() != 2 || !source_.resizable() || handed_.storage_offset() != 0 ||
        source_.nbytes() != handed_.nbytes() || handed_.numel() == 0) {
      return;
    }
    if (internals::is_weakly_referenced(source_)) return;
    Lease lease = parameter.try_lease(slot, round);
    if (!lease) return;
    point_at(slot, std::move(lease), source_);
  }
  source_ = {};
}

void Grad::deliver(SlotRef slot, std::uint64_t round) {
  // The script may have views of the gradient that a copy has replaced.
  if (has_late_part_ && baseline_.defined()) baseline_.variable_data().copy_(view_of(slot));
  baseline_.reset();
  if (handed_over()) try_swap(slot, round);
  const auto takes_no_copy = [&] {
    return internals::is_lazy_zero(handed_) ||
           at::has_internal_overlap(handed_) == at::MemOverlap::Yes;
  };
  if (!handed_over() || (source_ && takes_no_copy())) {
    const Lease lease = parameter.try_lease(slot, round);
    parameter.tensor.mutable_grad() = lease ? view_of(slot) : view_of(slot).clone();
    return;
  }
  if (source_) handed_.variable_data().copy_(view_of(slot));
  parameter.tensor.mutable_grad() = handed_;
}

bool Grad::fits_slot(const at::Tensor& gradient) const {
  if (gradient.scalar_type() != parameter.type || gradient.is_conj() || gradient.is_neg() ||
      internals::is_lazy_zero(gradient)) {
    return false;
  }
  for (std::size_t dim = 0; dim < parameter.sizes.size(); ++dim) {
    if (parameter.sizes[dim] > 1 && gradient.strides()[dim] != parameter.strides[dim]) return false;
  }
  return true;
}

at::Tensor Grad::slot_shaped_copy(const at::Tensor& gradient) const {
  const at::Tensor values = gradient.detach();
  const auto options = at::dtype(parameter.type).device(parameter.device);
  return at::empty_strided(parameter.sizes, parameter.strides, options)
      .copy_(values.is_sparse() ? values.to_dense() : values);
}

Gradient Grad::describe(const at::Tensor& source) const {
  const TensorEntry& entry = parameter.entry;
  return {source.data_ptr(), entry.count, entry.type, current_stream(entry.device)};
}

at::Tensor Grad::view_of(SlotRef slot) const {
  at::Tensor view = at::empty({0}, at::dtype(parameter.type).device(parameter.device));
  point_at(slot, slot.lease(), view.storage());
  view.storage().set_nbytes(parameter.entry.count * size_of(parameter.entry.type));
  internals::set_shape(view, parameter.sizes, parameter.strides);
  return view;
}

}  // namespace brigade::ddp
