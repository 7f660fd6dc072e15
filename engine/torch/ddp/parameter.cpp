#include "torch/ddp/parameter.h"

#include <brigade/error.h>
#include <c10/util/strides.h>

#include <utility>

#include "torch/ddp/leased.h"

namespace brigade::ddp {
namespace {

// Autograd gives a gradient its parameter's strides, if those leave no gap.
std::vector<std::int64_t> gradient_strides(const at::Tensor& parameter) {
  const bool kept = is_strided(parameter) && parameter.is_non_overlapping_and_dense();
  return kept ? parameter.strides().vec()
              : c10::IntArrayRef(c10::contiguous_strides(parameter.sizes())).vec();
}

}  // namespace

Parameter::Parameter(const ParameterInfo& info)
    : name(info.name),
      tensor(info.tensor),
      type(gradient_type(tensor)),
      device(tensor.device()),
      sizes(tensor.sizes().vec()),
      strides(gradient_strides(tensor)),
      sparse_(info.sparse) {
  if (wants_slot()) require_averageable();
  const auto count = static_cast<std::size_t>(c10::multiply_integers(sizes));
  entry = {{name, c10::isComplexType(type) ? 2 * count : count,
            number_type(type).value_or(DType::fp32),
            device.is_cuda() ? device_id(device) : DeviceId{}, info.normalization}};
  entry.arrangement = cat(type, " of shape ", c10::IntArrayRef(sizes));
  if (is_strided(tensor) && !tensor.is_contiguous()) {
    entry.arrangement += cat(" and strides ", c10::IntArrayRef(strides));
  }
}

bool Parameter::is(const at::Tensor& other) const {
  return other.is_same(tensor) && gradient_type(other) == type && other.device() == device &&
         other.sizes() == sizes &&
         (!is_strided(other) || other.strides() == strides || gradient_strides(other) == strides);
}

void Parameter::require_averageable() const {
  require_dense({name, tensor});
  // Only a grad_dtype of None allows that.
  if (grad().defined() && c10::promoteTypes(grad().scalar_type(), type) != type) {
    throw UsageError(cat("the gradient of ", name, " is of type ", grad().scalar_type(),
                         ", and would be rounded to ", type, ". Set its grad_dtype."));
  }
  if (number_type(type)) return;
  throw UsageError(cat("the gradient of ", name, " is of type ", type, ", and brigade averages ",
                       "fp32, fp64, fp16, bf16 and their complex types. Set its grad_dtype."));
}

// If the last lease is still alive, the script has kept that gradient. Its bucket has then moved,
// and left a mapping behind. A script that did so at every step would run out of mappings, so each
// time it does, leases pause four times as long.
Lease Parameter::try_lease(SlotRef slot, std::uint64_t round) {
  if (!std::exchange(lease_, {}).expired()) paused_until_ = round + (pause_ *= 4);
  if (round < paused_until_ || !may_lease(device)) return nullptr;
  Lease lease = slot.lease();
  lease_ = lease;
  return lease;
}

}  // namespace brigade::ddp
