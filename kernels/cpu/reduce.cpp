#include "kernels/cpu/reduce.h"

namespace brigade {
namespace {

template <DType In, DType Out, bool Divide>
void vector_sum(ReduceKernel::Inputs inputs, ReduceKernel::Outputs outputs, std::size_t count,
                std::size_t ranks) {
  cpu::sum({.inputs = inputs,
            .outputs = outputs,
            .type = In,
            .wire = In,
            .count = count,
            .divisor = Divide ? static_cast<double>(ranks) : 1,
            .output_type = Out});
}

template <DType Type, bool Divide>
ReduceKernel summing() {
  constexpr DType wide = Type == DType::fp64 ? Type : DType::fp32;
  return {vector_sum<Type, Type, Divide>, vector_sum<Type, wide, false>,
          vector_sum<wide, Type, Divide>, size_of(Type), size_of(wide)};
}

// Sums and means use the kernel that gradients do.
template <class T, DType Type>
ReduceKernel gradient_type_kernel(Operator op) {
  if (op == Operator::sum) return summing<Type, false>();
  return op == Operator::avg ? summing<Type, true>() : float_kernel<T>(op);
}

ReduceKernel loops_for(Buffer::Type type, Operator op) {
  using enum Buffer::Type;
  // clang-format off
  switch (type) {
    case fp32:   return gradient_type_kernel<float, DType::fp32>(op);
    case fp64:   return gradient_type_kernel<double, DType::fp64>(op);
    case fp16:   return gradient_type_kernel<Half, DType::fp16>(op);
    case bf16:   return gradient_type_kernel<BFloat, DType::bf16>(op);
    case int32:  return integer_kernel<std::int32_t>(op);
    case int64:  return integer_kernel<std::int64_t>(op);
    case uint32: return integer_kernel<std::uint32_t>(op);
    case uint64: return integer_kernel<std::uint64_t>(op);
    case bytes:  return integer_kernel<std::uint8_t>(op);
  }
  // clang-format on
  return {};
}

}  // namespace

ReduceKernel reduce_kernel(Buffer::Type type, Operator op) {
  ReduceKernel kernel = loops_for(type, op);
  kernel.type = type;
  kernel.op = op;
  return kernel;
}

}  // namespace brigade
