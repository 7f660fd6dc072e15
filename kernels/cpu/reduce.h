// The arithmetic of an allreduce, for every operator and type of element.
//
// Values are combined in the order of the inputs. Floats narrower than fp32 are combined in fp32
// and rounded once, a NaN wins a minimum or a maximum, integers wrap, and the mean of integers is
// rounded towards zero.
#pragma once

#include <brigade/buffer.h>

#include <algorithm>
#include <array>
#include <functional>
#include <span>

#include "kernels/cpu/kernels.h"
#include "kernels/number.h"

namespace brigade {

enum class Operator : std::uint8_t { sum, avg, product, min, max, band, bor, bxor };

struct ReduceKernel {
  using Inputs = std::span<const void* const>;
  using Outputs = std::span<void* const>;
  // Writes `count` results to every output, which may be one of the inputs. A mean is taken over
  // `ranks`.
  using Loop = void (*)(Inputs, Outputs, std::size_t count, std::size_t ranks);

  Loop whole = nullptr;  // null if the operator means nothing for the type
  // The same work in two stages, for ranks on several hosts. The first combines the inputs of one
  // host into partials, which lose nothing. The second combines the hosts' partials.
  Loop within_host = nullptr;
  Loop between_hosts = nullptr;
  std::size_t element_bytes = 1;
  std::size_t partial_bytes = 1;

  // For a library that does the arithmetic itself. Only reduce_kernel(type, op) sets them.
  Buffer::Type type = Buffer::Type::bytes;
  Operator op{};
};

// Bytes count as unsigned integers.
ReduceKernel reduce_kernel(Buffer::Type type, Operator op);

namespace folding {

struct Mean : std::plus<> {};
struct Product {
  // Without the 1U, two 16-bit values would be multiplied as int, and could overflow.
  auto operator()(auto a, auto b) const { return 1U * a * b; }
};
struct Least {
  auto operator()(auto a, auto b) const { return a < b || std::isnan(a) ? a : b; }
};
struct Greatest {
  auto operator()(auto a, auto b) const { return a > b || std::isnan(a) ? a : b; }
};

template <class T>
constexpr bool is_16_bit = std::is_same_v<T, Half> || std::is_same_v<T, BFloat>;

template <class To, class From>
To convert(From value) {
  if constexpr (is_16_bit<From>) {
    return widen(value);
  } else if constexpr (is_16_bit<To>) {
    return narrow<To>(value);
  } else {
    return static_cast<To>(value);
  }
}

// It works in blocks, so that each of its loops is one that the compiler can vectorise.
template <class In, class Wide, class Out, class Fold>
void fold(ReduceKernel::Inputs inputs, ReduceKernel::Outputs outputs, std::size_t count,
          std::size_t ranks) {
  constexpr std::size_t block = 512;
  std::array<Wide, block> partial;
  std::array<Out, block> result;
  for (std::size_t start = 0; start < count; start += block) {
    const std::size_t size = std::min(block, count - start);
    const In* first = static_cast<const In*>(inputs[0]) + start;
    for (std::size_t i = 0; i < size; ++i) partial[i] = convert<Wide>(first[i]);
    for (const void* input : inputs.subspan(1)) {
      const In* next = static_cast<const In*>(input) + start;
      for (std::size_t i = 0; i < size; ++i) {
        partial[i] = static_cast<Wide>(Fold()(partial[i], convert<Wide>(next[i])));
      }
    }
    const auto divisor = static_cast<Wide>(std::is_same_v<Fold, Mean> ? ranks : 1);
    for (std::size_t i = 0; i < size; ++i) result[i] = convert<Out>(partial[i] / divisor);
    for (void* output : outputs) {
      std::memcpy(static_cast<Out*>(output) + start, result.data(), size * sizeof(Out));
    }
  }
}

template <class Stored, class Wide, class Fold>
ReduceKernel kernel() {
  using Within = std::conditional_t<std::is_same_v<Fold, Mean>, std::plus<>, Fold>;
  return {fold<Stored, Wide, Stored, Fold>, fold<Stored, Wide, Wide, Within>,
          fold<Wide, Wide, Stored, Fold>, sizeof(Stored), sizeof(Wide)};
}

}  // namespace folding

// The next two serve the types that Buffer::Type does not list. A float need only convert to and
// from fp32.
template <class T>
ReduceKernel float_kernel(Operator op) {
  using namespace folding;
  switch (op) {
    case Operator::sum:
      return kernel<T, Real<T>, std::plus<>>();
    case Operator::avg:
      return kernel<T, Real<T>, Mean>();
    case Operator::product:
      return kernel<T, Real<T>, Product>();
    case Operator::min:
      return kernel<T, Real<T>, Least>();
    case Operator::max:
      return kernel<T, Real<T>, Greatest>();
    default:
      return {};
  }
}

template <class T>
ReduceKernel integer_kernel(Operator op) {
  using namespace folding;
  using Bits = std::make_unsigned_t<T>;  // wraps, and gives the same bits
  switch (op) {
    case Operator::sum:
      return kernel<Bits, Bits, std::plus<>>();
    case Operator::avg:
      return kernel<T, std::conditional_t<sizeof(T) == 8, __int128, std::int64_t>, Mean>();
    case Operator::product:
      return kernel<Bits, Bits, Product>();
    case Operator::min:
      return kernel<T, T, Least>();
    case Operator::max:
      return kernel<T, T, Greatest>();
    case Operator::band:
      return kernel<Bits, Bits, std::bit_and<>>();
    case Operator::bor:
      return kernel<Bits, Bits, std::bit_or<>>();
    case Operator::bxor:
      return kernel<Bits, Bits, std::bit_xor<>>();
  }
  return {};
}

}  // namespace brigade
