#include "torch/backend/operators.h"

#include <brigade/error.h>

#include "core/text.h"

namespace brigade::backend {
namespace {

ReduceKernel find_kernel(c10::ScalarType type, Operator op) {
  using enum Buffer::Type;
  // A complex number's parts are added apart, and no other operator treats them so.
  if (c10::isComplexType(type) && op != Operator::sum && op != Operator::avg) return {};
  if (type == c10::kBool && op == Operator::avg) return {};
  // clang-format off
  switch (c10::toRealValueType(type)) {
    case c10::kFloat:           return reduce_kernel(fp32, op);
    case c10::kDouble:          return reduce_kernel(fp64, op);
    case c10::kHalf:            return reduce_kernel(fp16, op);
    case c10::kBFloat16:        return reduce_kernel(bf16, op);
    case c10::kFloat8_e4m3fn:   return float_kernel<c10::Float8_e4m3fn>(op);
    case c10::kFloat8_e4m3fnuz: return float_kernel<c10::Float8_e4m3fnuz>(op);
    case c10::kFloat8_e5m2:     return float_kernel<c10::Float8_e5m2>(op);
    case c10::kFloat8_e5m2fnuz: return float_kernel<c10::Float8_e5m2fnuz>(op);
    case c10::kFloat8_e8m0fnu:  return float_kernel<c10::Float8_e8m0fnu>(op);
    case c10::kChar:            return integer_kernel<std::int8_t>(op);
    case c10::kShort:           return integer_kernel<std::int16_t>(op);
    case c10::kInt:             return reduce_kernel(int32, op);
    case c10::kLong:            return reduce_kernel(int64, op);
    case c10::kByte:            return reduce_kernel(bytes, op);
    case c10::kUInt16:          return integer_kernel<std::uint16_t>(op);
    case c10::kUInt32:          return reduce_kernel(uint32, op);
    case c10::kUInt64:          return reduce_kernel(uint64, op);
    // As in NCCL, the sum of truths is whether any holds.
    case c10::kBool:            return reduce_kernel(bytes, op == Operator::sum ? Operator::bor : op);
    default:                    return {};
  }
  // clang-format on
}

}  // namespace

std::string name_of(c10::ScalarType type) { return std::string(c10::getDtypeNames(type).first); }

const char* name_of(Operator op) {
  constexpr std::array names{"sum", "avg", "product", "min", "max", "band", "bor", "bxor"};
  return names.at(static_cast<std::size_t>(op));
}

ReduceKernel kernel_for(c10::ScalarType type, Operator op) {
  const ReduceKernel kernel = find_kernel(type, op);
  if (kernel.whole != nullptr) return kernel;
  throw UsageError(cat("the operator ", name_of(op), " is not defined for ", name_of(type),
                       " tensors. Convert them, or use another operator."));
}

}  // namespace brigade::backend
