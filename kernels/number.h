// The four number types, one value at a time, for the host and for CUDA kernels alike.
#pragma once

#include <brigade/types.h>

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __CUDACC__
#define BRIGADE_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define BRIGADE_HOST_DEVICE inline
#endif

namespace brigade {

struct Half {
  std::uint16_t bits;
};
struct BFloat {
  std::uint16_t bits;
};

// The type in which values of T are added and divided.
template <class T>
using Real = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Calls `function` with a zero of the C++ type that `type` names.
template <class Function>
decltype(auto) with_type(DType type, Function&& function) {
  if (type == DType::fp32) return function(float{});
  if (type == DType::bf16) return function(BFloat{});
  if (type == DType::fp16) return function(Half{});
  return function(double{});
}

template <class To, class From>
BRIGADE_HOST_DEVICE To same_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

BRIGADE_HOST_DEVICE float widen(float value) { return value; }
BRIGADE_HOST_DEVICE double widen(double value) { return value; }
BRIGADE_HOST_DEVICE float widen(BFloat value) {
  return same_bits<float>(std::uint32_t{value.bits} << 16);
}
BRIGADE_HOST_DEVICE float widen(Half value) {
#ifdef __CUDA_ARCH__
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
#else
  const std::uint32_t size = value.bits & 0x7fffU;
  std::uint32_t bits = (size << 13) + ((127U - 15) << 23);
  if (size >= 0x7c00) bits |= 0x7f800000;
  if (size < 0x0400) bits = same_bits<std::uint32_t>(static_cast<float>(size) * 0x1p-24F);
  return same_bits<float>(bits | (value.bits & 0x8000U) << 16);
#endif
}

BRIGADE_HOST_DEVICE BFloat to_bfloat(float value) {
  const auto bits = same_bits<std::uint32_t>(value);
  const bool nan = (bits & 0x7fffffff) > 0x7f800000;
  const std::uint32_t rounded = nan ? bits | 0x00400000 : bits + 0x7fff + (bits >> 16 & 1);
  return {static_cast<std::uint16_t>(rounded >> 16)};
}

BRIGADE_HOST_DEVICE Half to_half(float value) {
#ifdef __CUDA_ARCH__
  Half result;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
  return result;
#else
  const auto bits = same_bits<std::uint32_t>(value);
  const std::uint32_t size = bits & 0x7fffffff;
  std::uint32_t result = 0x7c00;
  if (size > 0x7f800000) {
    result = 0x7e00 | (size >> 13 & 0x3ff);
  } else if (size < (127U - 14) << 23) {
    // Floats near 0.5 are 2^-24 apart, like fp16's subnormals, so the addition does the rounding.
    result = same_bits<std::uint32_t>(same_bits<float>(size) + 0.5F) & 0x7ff;
  } else if (size < (127U + 16) << 23) {
    result = (size - ((127U - 15) << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  }
  return {static_cast<std::uint16_t>(result | (bits >> 16 & 0x8000))};
#endif
}

// Truncates, and sets the last bit if anything was lost. Rounding the result to 16 bits gives the
// same as rounding the double itself, which rounding to nearest twice would not.
BRIGADE_HOST_DEVICE float round_to_odd(double value) {
  const auto nearest = static_cast<float>(value);
  const double size = fabs(static_cast<double>(nearest));
  const bool above = size > fabs(value);
  const bool inexact = above || size < fabs(value);
  return same_bits<float>((same_bits<std::uint32_t>(nearest) - above) | inexact);
}

// Rounds a float or a double to the nearest T, ties to even.
template <class T, class From>
BRIGADE_HOST_DEVICE T narrow(From value) {
  if constexpr (std::is_floating_point_v<T>) {
    return static_cast<T>(value);
  } else if constexpr (std::is_same_v<From, double>) {
    return narrow<T>(round_to_odd(value));
  } else if constexpr (std::is_same_v<T, Half>) {
    return to_half(value);
  } else {
    return to_bfloat(value);
  }
}

// Division that costs a multiplication where the result is the same: by a power of two.
template <class R>
struct Divisor {
  R value = 1;
  R reciprocal = 1;
  bool exact = true;

  Divisor() = default;
  explicit Divisor(double divisor)
      : value(static_cast<R>(divisor)),
        reciprocal(1 / value),
        exact(same_bits<std::uint64_t>(divisor) << 12 == 0 && std::isnormal(reciprocal)) {}

  BRIGADE_HOST_DEVICE R divide(R x) const { return exact ? x * reciprocal : x / value; }
};

// `eps` in type R, rounded up, so that |x| < bound exactly when |x| < eps, for every x of type R.
template <class R>
BRIGADE_HOST_DEVICE R zero_bound(double eps) {
  const auto bound = static_cast<R>(eps);
  return bound < eps ? std::nextafter(bound, R{INFINITY}) : bound;
}

}  // namespace brigade
