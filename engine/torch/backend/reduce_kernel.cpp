#include "torch/backend/reduce_kernel.h"

#include <brigade/error.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <type_traits>

#include "core/text.h"
#include "kernels/cpu/kernels.h"

namespace brigade::backend {
namespace {

using Inputs = std::span<const void* const>;
using Outputs = std::span<void* const>;
using Kernels = ReduceKernel::Kernels;

const char* name_of(Operator op) {
  constexpr std::array names{"sum", "avg", "product", "min", "max", "band", "bor", "bxor"};
  return names.at(static_cast<std::size_t>(op));
}

struct Product {
  // Without the 1U, two 16-bit values would be multiplied as int, and could overflow.
  template <class T>
  auto operator()(T a, T b) const {
    return 1U * a * b;
  }
};
struct Least {
  template <class T>
  T operator()(T a, T b) const {
    return a < b || std::isnan(a) ? a : b;
  }
};
struct Greatest {
  template <class T>
  T operator()(T a, T b) const {
    return a > b || std::isnan(a) ? a : b;
  }
};
struct Mean : std::plus<> {};

template <class In, class Wide, class Out, class Fold>
void fold(Inputs inputs, Outputs outputs, std::size_t count, std::size_t ranks) {
  constexpr std::size_t block = 512;
  std::array<Wide, block> partial;
  std::array<Out, block> result;
  for (std::size_t start = 0; start < count; start += block) {
    const std::size_t size = std::min(block, count - start);
    const auto values = [&](const void* input) { return static_cast<const In*>(input) + start; };
    std::copy_n(values(inputs[0]), size, partial.begin());
    for (const void* input : inputs.subspan(1)) {
      const In* next = values(input);
      for (std::size_t i = 0; i < size; ++i) {
        partial[i] = static_cast<Wide>(Fold()(partial[i], static_cast<Wide>(next[i])));
      }
    }
    const auto divisor = static_cast<Wide>(std::is_same_v<Fold, Mean> ? ranks : 1);
    for (std::size_t i = 0; i < size; ++i) result[i] = static_cast<Out>(partial[i] / divisor);
    for (void* output : outputs) {
      std::memcpy(static_cast<Out*>(output) + start, result.data(), size * sizeof(Out));
    }
  }
}

template <class Stored, class Wide, class Fold>
Kernels folding() {
  using Within = std::conditional_t<std::is_same_v<Fold, Mean>, std::plus<>, Fold>;
  return {fold<Stored, Wide, Stored, Fold>, fold<Stored, Wide, Wide, Within>,
          fold<Wide, Wide, Stored, Fold>, sizeof(Wide)};
}

template <DType In, DType Out, bool Divide>
void vector_sum(Inputs inputs, Outputs outputs, std::size_t count, std::size_t ranks) {
  cpu::sum({.inputs = inputs,
            .outputs = outputs,
            .type = In,
            .wire = In,
            .count = count,
            .divisor = Divide ? static_cast<double>(ranks) : 1,
            .output_type = Out});
}

template <DType Type, bool Divide>
Kernels summing() {
  constexpr DType wide = Type == DType::fp64 ? Type : DType::fp32;
  return {vector_sum<Type, Type, Divide>, vector_sum<Type, wide, false>,
          vector_sum<wide, Type, Divide>, size_of(wide)};
}

template <class T>
Kernels for_float(Operator op, Kernels sum, Kernels mean) {
  using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;
  switch (op) {
    case Operator::sum:
      return sum;
    case Operator::avg:
      return mean;
    case Operator::product:
      return folding<T, Wide, Product>();
    case Operator::min:
      return folding<T, Wide, Least>();
    case Operator::max:
      return folding<T, Wide, Greatest>();
    default:
      return {};
  }
}

template <class T, DType Type>
Kernels for_float(Operator op) {
  return for_float<T>(op, summing<Type, false>(), summing<Type, true>());
}

template <class T>
Kernels for_float8(Operator op) {
  return for_float<T>(op, folding<T, float, std::plus<>>(), folding<T, float, Mean>());
}

template <class T>
Kernels for_integer(Operator op) {
  using Bits = std::make_unsigned_t<T>;  // wraps, and gives the same bits
  switch (op) {
    case Operator::sum:
      return folding<Bits, Bits, std::plus<>>();
    case Operator::avg:
      return folding<T, std::conditional_t<sizeof(T) == 8, __int128, std::int64_t>, Mean>();
    case Operator::product:
      return folding<Bits, Bits, Product>();
    case Operator::min:
      return folding<T, T, Least>();
    case Operator::max:
      return folding<T, T, Greatest>();
    case Operator::band:
      return folding<Bits, Bits, std::bit_and<>>();
    case Operator::bor:
      return folding<Bits, Bits, std::bit_or<>>();
    case Operator::bxor:
      return folding<Bits, Bits, std::bit_xor<>>();
  }
  return {};
}

// As in NCCL, the sum of truths is whether any holds.
Kernels for_bool(Operator op) {
  if (op == Operator::avg) return {};
  return for_integer<std::uint8_t>(op == Operator::sum ? Operator::bor : op);
}

Kernels kernels_for(c10::ScalarType type, Operator op) {
  // A complex number's parts are added apart, and no other operator treats them so.
  if (c10::isComplexType(type) && op != Operator::sum && op != Operator::avg) return {};
  // clang-format off
  switch (c10::toRealValueType(type)) {
    case c10::kFloat:           return for_float<float, DType::fp32>(op);
    case c10::kDouble:          return for_float<double, DType::fp64>(op);
    case c10::kHalf:            return for_float<c10::Half, DType::fp16>(op);
    case c10::kBFloat16:        return for_float<c10::BFloat16, DType::bf16>(op);
    case c10::kFloat8_e4m3fn:   return for_float8<c10::Float8_e4m3fn>(op);
    case c10::kFloat8_e4m3fnuz: return for_float8<c10::Float8_e4m3fnuz>(op);
    case c10::kFloat8_e5m2:     return for_float8<c10::Float8_e5m2>(op);
    case c10::kFloat8_e5m2fnuz: return for_float8<c10::Float8_e5m2fnuz>(op);
    case c10::kFloat8_e8m0fnu:  return for_float8<c10::Float8_e8m0fnu>(op);
    case c10::kChar:            return for_integer<std::int8_t>(op);
    case c10::kShort:           return for_integer<std::int16_t>(op);
    case c10::kInt:             return for_integer<std::int32_t>(op);
    case c10::kLong:            return for_integer<std::int64_t>(op);
    case c10::kByte:            return for_integer<std::uint8_t>(op);
    case c10::kUInt16:          return for_integer<std::uint16_t>(op);
    case c10::kUInt32:          return for_integer<std::uint32_t>(op);
    case c10::kUInt64:          return for_integer<std::uint64_t>(op);
    case c10::kBool:            return for_bool(op);
    default:                    return {};
  }
  // clang-format on
}

}  // namespace

std::string name_of(c10::ScalarType type) { return std::string(c10::getDtypeNames(type).first); }

ReduceKernel::ReduceKernel(c10::ScalarType type, Operator op)
    : type_(type), op_(op), kernels_(kernels_for(type, op)) {
  if (kernels_.whole == nullptr) {
    throw UsageError(cat("the operator ", name_of(op), " is not defined for ", name_of(type),
                         " tensors. Convert them, or use another operator."));
  }
}

std::string ReduceKernel::name() const { return name_of(type_) + ", " + name_of(op_); }

void ReduceKernel::operator()(Inputs inputs, Outputs outputs, std::size_t count) const {
  kernels_.whole(inputs, outputs, reals(count), inputs.size());
}

std::size_t ReduceKernel::partial_bytes() const { return reals(kernels_.partial_bytes); }

void ReduceKernel::combine_ranks(Inputs inputs, void* partials, std::size_t count) const {
  kernels_.first(inputs, {&partials, 1}, reals(count), 1);
}

void ReduceKernel::combine_hosts(Inputs partials, void* output, std::size_t count,
                                 int ranks) const {
  kernels_.second(partials, {&output, 1}, reals(count), ranks);
}

std::size_t ReduceKernel::reals(std::size_t count) const {
  return c10::isComplexType(type_) ? 2 * count : count;
}

}  // namespace brigade::backend
