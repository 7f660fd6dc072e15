// The plain values that every part of brigade shares.
#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <limits>

#define BRIGADE_API __attribute__((visibility("default")))

namespace brigade {

enum class DType : std::uint8_t { fp32, fp64, fp16, bf16 };

constexpr std::size_t size_of(DType type) {
  switch (type) {
    case DType::fp64:
      return 8;
    case DType::fp32:
      return 4;
    case DType::fp16:
    case DType::bf16:
      break;
  }
  return 2;
}

constexpr const char* name_of(DType type) {
  switch (type) {
    case DType::fp32:
      return "fp32";
    case DType::fp64:
      return "fp64";
    case DType::fp16:
      return "fp16";
    case DType::bf16:
      return "bf16";
  }
  return "an unknown type";
}

// How ranks' values are added.
enum class Accumulate : std::uint8_t {
  automatic,  // fp32 on the host, native on a GPU
  fp32,       // 16-bit values are added in fp32 and rounded once
  native,     // by NCCL's own sum. Between hosts, each host's sum is rounded to the wire type.
};

// Where a tensor lives.
struct DeviceId {
  enum class Kind : std::uint8_t { host, cuda };
  Kind kind = Kind::host;
  int index = 0;

  static constexpr DeviceId cuda(int index) { return {Kind::cuda, index}; }
  auto operator<=>(const DeviceId&) const = default;
};

// A cudaStream_t for a CUDA tensor. For a host tensor pass nullptr, which is the calling thread.
using Stream = void*;

// What one pass learns about a tensor. `min`, `max` and the sums cover its finite values.
struct Statistics {
  double min = std::numeric_limits<double>::infinity();
  double max = -std::numeric_limits<double>::infinity();
  double sum = 0;
  double sum_of_squares = 0;
  std::uint64_t count = 0;  // every value, finite or not
  std::uint64_t zeros = 0;  // values smaller in size than the caller's eps
  std::uint64_t nans = 0;
  std::uint64_t infs = 0;

  constexpr void merge(const Statistics& other) {
    min = other.min < min ? other.min : min;
    max = other.max > max ? other.max : max;
    sum += other.sum;
    sum_of_squares += other.sum_of_squares;
    count += other.count;
    zeros += other.zeros;
    nans += other.nans;
    infs += other.infs;
  }
};

}  // namespace brigade
