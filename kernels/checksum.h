// A number that tells whether two ranks hold the same bits, for the host and for CUDA kernels
// alike. It is a sum of one term for each element, so the terms may be added in any order.
#pragma once

#include <cstddef>

#include "kernels/number.h"

namespace brigade {

// The elements first, first + stride, ... of an array: `count` in all.
struct Sample {
  const void* data = nullptr;
  DType type{};
  std::size_t count = 0;
  std::size_t first = 0;
  std::size_t stride = 1;
};

// Each step can be undone, so a change to one argument always changes the result.
BRIGADE_HOST_DEVICE std::uint64_t mix(std::uint64_t sum, std::uint64_t word) {
  const std::uint64_t product = (sum * 0x9e3779b97f4a7c15 ^ word) * 0xd6e8feb86659fd93;
  return product ^ product >> 32;
}

template <class T>
BRIGADE_HOST_DEVICE std::uint64_t sum_terms(const Sample& sample, std::size_t begin,
                                            std::size_t end, std::size_t step) {
  const T* data = static_cast<const T*>(sample.data) + sample.first;
  std::uint64_t sum = 0;
  for (std::size_t at = begin; at < end; at += step) {
    if constexpr (std::is_floating_point_v<T>) {
      using Bits = std::conditional_t<sizeof(T) == 8, std::uint64_t, std::uint32_t>;
      sum += mix(at, same_bits<Bits>(data[at * sample.stride]));
    } else {
      sum += mix(at, data[at * sample.stride].bits);
    }
  }
  return sum;
}

// The sum of the terms begin, begin + step, ... before `end`.
BRIGADE_HOST_DEVICE std::uint64_t checksum(const Sample& sample, std::size_t begin, std::size_t end,
                                           std::size_t step = 1) {
  if (sample.type == DType::fp32) return sum_terms<float>(sample, begin, end, step);
  if (sample.type == DType::fp64) return sum_terms<double>(sample, begin, end, step);
  return sample.type == DType::fp16 ? sum_terms<Half>(sample, begin, end, step)
                                    : sum_terms<BFloat>(sample, begin, end, step);
}

}  // namespace brigade
