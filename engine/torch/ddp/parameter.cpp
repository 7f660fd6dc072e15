#include "torch/ddp/parameter.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <brigade/error.h>
#include <c10/util/strides.h>

#include <utility>

namespace brigade::ddp {
namespace {

// Autograd's layout contract.
std::vector<std::int64_t> gradient_strides(const at::Tensor& parameter) {
  const auto contiguous = c10::contiguous_strides(parameter.sizes());
  std::vector<std::int64_t> strides(contiguous.begin(), contiguous.end());
  return is_strided(parameter) && parameter.is_non_overlapping_and_dense()
             ? parameter.strides().vec()
             : strides;
}

// The storage's deleter holds the lease.
void point_at_slot(const c10::Storage& storage, SlotRef place) {
  storage.set_data_ptr_noswap({place.address(), new Lease(place.bucket->lease(place.slot)),
                               [](void* lease) { delete static_cast<Lease*>(lease); },
                               storage.device()});
}

}  // namespace

Parameter::Parameter(NamedTensor named)
    : name_(named.name),
      tensor_(named.tensor),
      type_(gradient_type(tensor_)),
      device_(tensor_.device()),
      sizes_(tensor_.sizes().vec()),
      strides_(gradient_strides(tensor_)) {}

bool Parameter::is(const at::Tensor& tensor) const {
  return tensor.is_same(tensor_) && gradient_type(tensor) == type_ && tensor.device() == device_ &&
         tensor.sizes() == sizes_ &&
         (!is_strided(tensor) || tensor.strides() == strides_ ||
          gradient_strides(tensor) == strides_);
}

TensorEntry Parameter::make_entry() const {
  const auto count = static_cast<std::size_t>(c10::multiply_integers(sizes_));
  TensorEntry entry{{name_, c10::isComplexType(type_) ? 2 * count : count,
                     number_type(type_).value_or(DType::fp32),
                     device_.is_cuda() ? device_id(device_) : DeviceId{}}};
  entry.layout = cat(type_, " of shape ", c10::IntArrayRef(sizes_));
  if (is_strided(tensor_) && !tensor_.is_contiguous())
    entry.layout += cat(" and strides ", c10::IntArrayRef(strides_));
  return entry;
}

void Parameter::require_averageable() const {
  require_dense({name_, tensor_});
  // Only a grad_dtype of None allows that.
  if (grad().defined() && c10::promoteTypes(grad().scalar_type(), type_) != type_) {
    throw UsageError(cat("the gradient of ", name_, " is of type ", grad().scalar_type(),
                         ", and would be rounded to ", type_, ". Set its grad_dtype."));
  }
  if (number_type(type_)) return;
  throw UsageError(cat("the gradient of ", name_, " is of type ", type_, ", and brigade averages ",
                       "fp32, fp64, fp16, bf16 and their complex types. Set its grad_dtype."));
}

bool Parameter::fits_slot(const at::Tensor& gradient) const {
  if (gradient.is_sparse() || gradient.scalar_type() != type_ || gradient.is_conj() ||
      gradient.is_neg() || gradient._is_zerotensor()) {
    return false;
  }
  for (std::size_t dim = 0; dim < sizes_.size(); ++dim) {
    if (sizes_[dim] > 1 && gradient.strides()[dim] != strides_[dim]) return false;
  }
  return true;
}

at::Tensor Parameter::slot_shaped_copy(const at::Tensor& gradient) const {
  const at::Tensor values = gradient.detach();
  return at::empty_strided(sizes_, strides_, at::dtype(type_).device(device_))
      .copy_(values.is_sparse() ? values.to_dense() : values);
}

Gradient Parameter::describe(const at::Tensor& source) const {
  const DType type = *number_type(type_);
  return {source.data_ptr(), source.nbytes() / size_of(type), type,
          current_stream(device_id(device_))};
}

Gradient Parameter::stage(bool shared, bool visible) {
  const at::Tensor& gradient = grad();
  require_averageable();
  if (!is_plain(gradient)) {
    throw UsageError(cat("the gradient of ", name_,
                         " is neither a plain dense tensor nor a sparse ",
                         "COO one, so brigade cannot average it."));
  }
  if (gradient.sizes() != sizes_ || gradient.device() != device_) {
    throw UsageError(cat("the gradient of ", name_, " has shape ", gradient.sizes(), " on ",
                         gradient.device(), ", but in the forward pass the parameter had shape ",
                         c10::IntArrayRef(sizes_), " on ", device_, "."));
  }
  const at::Tensor source = !shared && fits_slot(gradient) ? gradient : slot_shaped_copy(gradient);
  staged_ = gradient;
  staged_version_ = version_of(gradient);
  source_ = source.storage();
  if (visible) handed_ = source;
  return describe(source);
}

// The engine may be reading a staged gradient, so what comes late must go elsewhere: into a tensor
// of its own, or, where the script could tell, into a copy of the whole.
void Parameter::before_accumulation() {
  if (!accumulated_) fresh_ = !grad().defined();
  if (!staged() || std::exchange(grew_, true)) return;
  if (!handed_.defined()) {
    tensor_.mutable_grad().reset();
  } else if (handed_.is_same(grad())) {
    tensor_.mutable_grad() = staged_ = handed_.clone();
  }
}

void Parameter::after_accumulation(const at::Tensor& part, bool part_was_seen) {
  if (!part.defined() || !tensor_.requires_grad()) return;
  accumulated_ = true;
  // Where it can, autograd makes the first part the gradient.
  if (part_was_seen && has_dense_grad() && is_plain(part) && grad().is_alias_of(part)) {
    shown_ = true;
  }
}

bool Parameter::was_dropped() const {
  return (accumulated_ || staged()) && !grad().defined() && (!grew_ || handed_.defined());
}

// Views of one tensor share a version, so there it may count another parameter's accumulation.
bool Parameter::was_edited() const {
  if (!staged() || grew_) return false;
  return !grad().is_same(staged_) ||
         (staged_.storage().use_count() <= 2 && version_of(staged_) != staged_version_);
}

std::optional<Gradient> Parameter::late_part() {
  if (!grew_ || !grad().defined()) return std::nullopt;
  late_ = slot_shaped_copy(grad());
  if (handed_.defined()) late_.sub_(handed_.detach());
  return describe(late_);
}

// A script that keeps a gradient moves its bucket, and leaves a mapping behind. One that did so at
// every step would run out of mappings, so each time it does, the swap pauses four times as long.
bool Parameter::may_lease() {
  if (!std::exchange(lease_, {}).expired()) pause_left_ = pause_ *= 4;
  return pause_left_ == 0;
}

void Parameter::try_swap(SlotRef place) {
  if (!source_ || !source_.is_alias_of(staged_.storage())) return;
  if (staged_.data_ptr() != place.address()) {
    if (!fresh_ || shown_ || was_seen(staged_) || !may_lease()) return;
    // Only the gradient and `source_` may refer to the storage, and the gradient must be all of it.
    // One that cannot be resized belongs to NumPy, a file or another process.
    if (source_.use_count() != 2 || !source_.resizable() || staged_.storage_offset() != 0 ||
        source_.nbytes() != staged_.nbytes() || staged_.numel() == 0) {
      return;
    }
    point_at_slot(source_, place);
    lease_ = place.bucket->lease(place.slot);
  }
  source_ = {};
}

at::Tensor Parameter::view_of(SlotRef place) const {
  at::Tensor view = at::empty({0}, at::dtype(type_).device(device_));
  point_at_slot(view.storage(), place);
  view.storage().set_nbytes(c10::multiply_integers(sizes_) * c10::elementSize(type_));
  view.unsafeGetTensorImpl()->set_sizes_and_strides(sizes_, strides_);
  return view;
}

void Parameter::deliver(SlotRef place) {
  // The script may have views of the gradient that a copy has replaced.
  if (grew_ && handed_.defined()) handed_.variable_data().copy_(view_of(place));
  handed_.reset();
  if (staged()) try_swap(place);
  if (!staged() || (source_ && (staged_._is_zerotensor() ||
                                at::has_internal_overlap(staged_) == at::MemOverlap::Yes))) {
    const bool leases = may_lease();
    staged_ = leases ? view_of(place) : view_of(place).clone();
    if (leases) lease_ = place.bucket->lease(place.slot);
  } else if (source_) {
    staged_.variable_data().copy_(view_of(place));
  }
  tensor_.mutable_grad() = staged_;
}

void Parameter::forget() {
  staged_.reset();
  source_ = {};
  handed_.reset();
  late_.reset();
  grew_ = accumulated_ = fresh_ = shown_ = false;
  if (pause_left_ > 0) --pause_left_;
}

}  // namespace brigade::ddp
