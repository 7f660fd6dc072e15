// Number formats and statistics from their definitions, in float64. It shares no code with
// kernels/.
#pragma once

#include <brigade/types.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <random>
#include <vector>

#include "support/catch.h"

namespace brigade::oracle {

using Values = std::vector<double>;

constexpr DType kTypes[] = {DType::fp32, DType::fp64, DType::fp16, DType::bf16};
constexpr double kInf = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

struct Layout {
  int fraction_bits;
  int max_exponent;
};

inline Layout layout_of(DType type) {
  if (type == DType::fp16) return {10, 15};
  if (type == DType::bf16) return {7, 127};
  return type == DType::fp32 ? Layout{23, 127} : Layout{52, 1023};
}

inline double round_to(DType type, double x) {
  if (type == DType::fp64 || x == 0 || !std::isfinite(x)) return x;
  const auto [fraction_bits, max_exponent] = layout_of(type);
  const int unit = std::max(std::ilogb(x), 1 - max_exponent) - fraction_bits;
  const double rounded = std::ldexp(std::nearbyint(std::ldexp(x, -unit)), unit);
  return std::ilogb(rounded) > max_exponent ? std::copysign(kInf, x) : rounded;
}

// The value of a 16-bit pattern.
inline double decode(DType type, unsigned bits) {
  const auto [fraction_bits, max_exponent] = layout_of(type);
  const unsigned one = 1U << fraction_bits;
  const unsigned fraction = bits % one;
  const auto exponent = static_cast<int>((bits & 0x7fff) / one);
  double size = fraction == 0 ? kInf : kNan;
  if (exponent <= 2 * max_exponent) {
    size = std::ldexp(fraction + (exponent > 0 ? one : 0),
                      std::max(exponent, 1) - max_exponent - fraction_bits);
  }
  return bits >= 0x8000 ? -size : size;
}

// The pattern of a value that a 16-bit type holds.
inline std::uint16_t encode(DType type, double x) {
  const auto [fraction_bits, max_exponent] = layout_of(type);
  int bits = (2 * max_exponent + 1) << fraction_bits | (std::isnan(x) ? 1 : 0);
  if (std::isfinite(x)) {
    const int exponent = std::max(std::ilogb(x), 1 - max_exponent);
    bits = ((exponent + max_exponent - 1) << fraction_bits) +
           static_cast<int>(std::ldexp(std::abs(x), fraction_bits - exponent));
  }
  return static_cast<std::uint16_t>(bits | (std::signbit(x) ? 0x8000 : 0));
}

// An array that starts `shift` elements after a 256-byte boundary, between guard bytes.
class Array {
 public:
  Array(DType type, const Values& values, std::size_t shift = 0)
      : type_(type), count_(values.size()), bytes_((count_ + shift) * size_of(type) + 768, kGuard) {
    start_ = 512 - reinterpret_cast<std::uintptr_t>(bytes_.data()) % 256 + shift * size_of(type);
    for (std::size_t i = 0; i < count_; ++i) {
      const double x = round_to(type, values[i]);
      if (type == DType::fp64) {
        put(i, x);
      } else if (type == DType::fp32) {
        put(i, static_cast<float>(x));
      } else {
        put(i, encode(type, x));
      }
    }
  }
  Array(Array&&) = default;

  void* data(std::size_t at = 0) { return bytes_.data() + start_ + at * size_of(type_); }

  // Also checks that nothing was written around the array.
  Values values() const {
    const auto* first = bytes_.data() + start_;
    const auto guard = [](unsigned char byte) { return byte == kGuard; };
    if (!std::all_of(first - 256, first, guard) ||
        !std::all_of(first + count_ * size_of(type_), bytes_.data() + bytes_.size(), guard)) {
      FAIL("memory outside the array was written");
    }
    Values result(count_);
    for (std::size_t i = 0; i < count_; ++i) {
      result[i] = type_ == DType::fp64   ? get<double>(i)
                  : type_ == DType::fp32 ? get<float>(i)
                                         : decode(type_, get<std::uint16_t>(i));
    }
    return result;
  }

 private:
  static constexpr unsigned char kGuard = 0x5a;

  template <class T>
  void put(std::size_t i, T value) {
    std::memcpy(data(i), &value, sizeof value);
  }
  template <class T>
  T get(std::size_t i) const {
    T value;
    std::memcpy(&value, bytes_.data() + start_ + i * sizeof value, sizeof value);
    return value;
  }

  DType type_;
  std::size_t count_;
  std::vector<unsigned char> bytes_;
  std::size_t start_;
};

// Values of `type` over a few orders of magnitude. With `odd`, one in 16 is a special case.
inline Values sample(DType type, std::size_t count, unsigned seed, bool odd = false) {
  const double odd_values[] = {0.0,     -0.0,    kNan,     kInf,     -kInf, 65504, -65520,
                               0x1p-24, 0x3p-26, 0x1p-133, 0x1p-149, 3e38,  -1e30, 1e-30};
  std::minstd_rand random(seed + 1);
  Values values(count);
  for (double& x : values) {
    const double unit = std::uniform_real_distribution<>(-1, 1)(random);
    x = std::ldexp(unit, static_cast<int>(random() % 8) - 4);
    if (odd && random() % 16 == 0) x = odd_values[random() % std::size(odd_values)];
    x = round_to(type, x);
  }
  return values;
}

// The mean that the kernels promise. One fp32 operation is the float64 one, rounded.
inline Values mean(const std::vector<Values>& inputs, DType from, DType to, double divisor,
                   DType wire = DType::fp64) {
  const DType arithmetic = from == DType::fp64 ? from : DType::fp32;
  Values result(inputs[0].size());
  for (std::size_t i = 0; i < result.size(); ++i) {
    double total = -0.0;
    for (const Values& input : inputs) {
      total = round_to(arithmetic, total + round_to(wire, input[i]));
    }
    result[i] = round_to(to, round_to(wire, round_to(arithmetic, total / divisor)));
  }
  return result;
}

// Equal to the bit, except that any NaN is as good as another.
inline void require_same(const Values& actual, const Values& expected) {
  REQUIRE(actual.size() == expected.size());
  for (std::size_t i = 0; i < actual.size(); ++i) {
    const double a = actual[i];
    const double b = expected[i];
    if (std::isnan(b) ? !std::isnan(a) : a != b || std::signbit(a) != std::signbit(b)) {
      FAIL("element " << i << " is " << std::hexfloat << a << ", not " << b);
    }
  }
}

inline void require_statistics(const Statistics& actual, const Values& values, double eps) {
  Statistics expected;
  double sum_of_sizes = 0;
  for (const double x : values) {
    expected.nans += std::isnan(x) ? 1 : 0;
    expected.infs += std::isinf(x) ? 1 : 0;
    if (!std::isfinite(x)) continue;
    expected.zeros += std::abs(x) < eps ? 1 : 0;
    expected.min = std::min(expected.min, x);
    expected.max = std::max(expected.max, x);
    expected.sum += x;
    expected.sum_of_squares += x * x;
    sum_of_sizes += std::abs(x);
  }
  REQUIRE(actual.count == values.size());
  REQUIRE(actual.nans == expected.nans);
  REQUIRE(actual.infs == expected.infs);
  REQUIRE(actual.zeros == expected.zeros);
  REQUIRE(actual.min == expected.min);
  REQUIRE(actual.max == expected.max);
  REQUIRE(std::abs(actual.sum - expected.sum) <= 1e-6 * sum_of_sizes);
  REQUIRE(std::abs(actual.sum_of_squares - expected.sum_of_squares) <=
          1e-6 * expected.sum_of_squares);
}

}  // namespace brigade::oracle
