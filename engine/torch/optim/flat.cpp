#include "torch/optim/flat.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <tuple>
#include <utility>

#include "kernels/checksum.h"
#include "torch/ddp/tensors.h"
#include "torch/internals.h"

namespace brigade::optim {
namespace {

bool holds_its_values(const at::Tensor& tensor) {
  return !tensor.is_conj() && !tensor.is_neg() && !internals::is_lazy_zero(tensor);
}

// A dimension of one element may have any stride.
std::uint64_t layout_of(const at::Tensor& tensor) {
  std::uint64_t sum = 0;
  for (std::int64_t dim = 0; dim < tensor.dim(); ++dim) {
    sum = mix(mix(sum, tensor.size(dim)), tensor.size(dim) > 1 ? tensor.stride(dim) : 0);
  }
  return sum;
}

// A script can write a gradient and leave its version alone, as through `.data` or NumPy. But it
// must get hold of the tensor first, which from then on has a Python object.
bool script_has_seen(const at::Tensor& gradient) {
  return internals::was_seen(gradient) ||
         (gradient.has_storage() && gradient.storage().use_count() > 1);
}

// From its first byte to after its last.
std::pair<std::uintptr_t, std::uintptr_t> extent_of(const at::Tensor& tensor) {
  std::int64_t elements = 1;
  for (std::int64_t dim = 0; dim < tensor.dim(); ++dim) {
    elements += (tensor.size(dim) - 1) * tensor.stride(dim);
  }
  const auto start = reinterpret_cast<std::uintptr_t>(tensor.const_data_ptr());
  return {start, start + elements * tensor.element_size()};
}

}  // namespace

Flat::Flat(std::string given_name, at::Tensor given)
    : name(std::move(given_name)), parameter(std::move(given)), gradient(parameter.grad()) {
  const auto refuse = [&](const auto&... reason) {
    throw UsageError(cat("brigade.optim cannot update ", name, ": ", reason...,
                         ". Use torch's optimizer for it."));
  };
  if (gradient.is_sparse()) gradient = gradient.to_dense();
  if (!ddp::is_plain(parameter) || !ddp::is_plain(gradient)) {
    refuse("it or its gradient is no plain dense tensor, as a DTensor or a quantized one is not");
  }
  if (!parameter.is_cpu() && !parameter.is_cuda()) refuse("it is on ", parameter.device());
  if (!ddp::number_type(parameter.scalar_type())) refuse("its type is ", parameter.scalar_type());
  if (at::has_internal_overlap(parameter) == at::MemOverlap::Yes) {
    refuse("several of its elements have the same address");
  }
  if (parameter.numel() > 0 && parameter.storage().data() == nullptr)
    refuse("its memory was freed");
  if (gradient.sizes() != parameter.sizes() || gradient.device() != parameter.device()) {
    refuse("its gradient has another shape or device");
  }

  const bool direct = parameter.is_non_overlapping_and_dense() && holds_its_values(parameter);
  weights =
      direct ? parameter : at::empty_like(parameter.resolve_conj().resolve_neg()).copy_(parameter);
  // The kernel reads a gradient of another type too, among those that it computes with in fp32.
  const auto is_narrow = [](const at::Tensor& tensor) {
    const auto type = tensor.scalar_type();
    return type == at::kFloat || type == at::kHalf || type == at::kBFloat16;
  };
  const auto type = (is_narrow(weights) && is_narrow(gradient) ? gradient : weights).scalar_type();
  if (gradient.scalar_type() != type || layout_of(gradient) != layout_of(weights) ||
      !holds_its_values(gradient)) {
    gradient = at::empty_like(weights, at::dtype(type)).copy_(gradient);
  }
}

optimizer::Tensor Flat::describe() const {
  const auto type_of = [](const at::Tensor& tensor) {
    return ddp::number_type(tensor.scalar_type()).value_or(DType{});
  };
  optimizer::Tensor tensor{.name = name,
                           .device = ddp::device_id(weights.device()),
                           .count = weights.nbytes() / size_of(type_of(weights)),
                           .type = type_of(weights),
                           .gradient_type = type_of(gradient),
                           .weights = weights.mutable_data_ptr(),
                           .gradient = gradient.const_data_ptr(),
                           .layout = layout_of(weights),
                           .doubts_gradient = script_has_seen(parameter.grad()),
                           .overlaps = overlaps};
  if (overlaps && !weights.is_same(parameter)) {
    tensor.before = [this] { weights.copy_(parameter); };
    tensor.after = [this] { parameter.copy_(weights); };
  }
  return tensor;
}

at::Tensor Flat::array_at(void* data, DType type) const {
  return at::from_blob(data, weights.sizes(), weights.strides(),
                       at::dtype(ddp::scalar_type(type)).device(weights.device()));
}

void Flat::finish() const {
  if (weights.is_same(parameter)) return internals::bump_version(parameter);
  if (!overlaps) parameter.copy_(weights);
}

void mark_overlaps(std::span<Flat> flats) {
  std::vector<std::tuple<std::pair<std::uintptr_t, std::uintptr_t>, ddp::Identity, Flat*>> extents;
  for (Flat& flat : flats) {
    if (flat.parameter.numel() == 0) continue;
    extents.emplace_back(extent_of(flat.parameter), ddp::identity_of(flat.parameter), &flat);
  }
  std::ranges::sort(extents);
  Flat* furthest = nullptr;  // of those so far, the one that ends last
  std::uintptr_t end = 0;
  ddp::Identity previous = nullptr;
  for (const auto& [extent, identity, flat] : extents) {
    if (std::exchange(previous, identity) == identity) {
      throw UsageError(cat("the optimizer was given ", flat->name, " twice. List it once."));
    }
    if (furthest != nullptr && extent.first < end) furthest->overlaps = flat->overlaps = true;
    if (extent.second > end) std::tie(furthest, end) = std::pair(flat, extent.second);
  }
}

}  // namespace brigade::optim
