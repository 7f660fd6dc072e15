#include "torch/backend/staging.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>

namespace brigade::backend {
namespace {

bool stands_for_itself(const at::Tensor& tensor) {
  return tensor.is_sparse() || (tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg());
}

}  // namespace

// Collectives are invisible to autograd, and may write parameters and inference tensors.
Staging::Staging(std::vector<at::Tensor> inputs, std::vector<at::Tensor> outputs, Access access)
    : inputs(std::move(inputs)), outputs(std::move(outputs)) {
  const at::AutoDispatchBelowADInplaceOrView unrecorded;
  for (auto& input : this->inputs) {
    if (!stands_for_itself(input)) input = stand_in(input, true);
  }
  for (auto& output : this->outputs) {
    if (stands_for_itself(output)) continue;
    auto original = std::exchange(output, stand_in(output, access != Access::write));
    if (access != Access::read) owed_.emplace_back(std::move(original), output);
  }
}

at::Tensor Staging::stand_in(const at::Tensor& tensor, bool with_values) {
  const auto& result = stand_ins_.emplace_back(at::empty(tensor.sizes(), tensor.options()));
  return with_values ? result.copy_(tensor) : result;
}

std::optional<c10::Device> Staging::gpu() const {
  if (stand_ins_.empty() || !stand_ins_[0].is_cuda()) return std::nullopt;
  return stand_ins_[0].device();
}

void Staging::keep_for(c10::Stream stream) const {
  for (const auto& tensor : stand_ins_) tensor.record_stream(stream);
  for (const auto& [original, result] : owed_) original.record_stream(stream);
}

void Staging::copy_back() {
  const at::AutoDispatchBelowADInplaceOrView unrecorded;
  for (const auto& [original, result] : std::exchange(owed_, {})) original.copy_(result);
}

}  // namespace brigade::backend
