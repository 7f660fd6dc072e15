// Arithmetic on host memory, in the best instruction set that the machine runs.
//
// Pointers need only the alignment of their element type. Narrowing rounds to nearest even and
// keeps NaN, infinity and subnormals. Arithmetic is in fp64 if the inputs are fp64, else in fp32.
// An element's result depends on neither the instruction set nor its position in the array.
#pragma once

#include <brigade/types.h>

#include <cstddef>
#include <optional>
#include <span>

namespace brigade::cpu {

// Asks a kernel to merge the statistics of what it handles into `*into`, unless that is null.
struct Probe {
  Statistics* into = nullptr;
  double eps = 0;
};

// destination = source / divisor. The two are the same array of the same type, or do not overlap.
struct Pack {
  const void* source = nullptr;
  DType source_type{};
  void* destination = nullptr;
  DType destination_type{};
  std::size_t count = 0;
  double divisor = 1;
  Probe before{};  // the source's values
  Probe after{};   // the destination's values
};
void pack(const Pack& job);

// Every output = (inputs[0] + inputs[1] + ...) / divisor, added in that order and rounded once.
// An output may be one of the inputs.
struct Sum {
  std::span<const void* const> inputs;
  std::span<void* const> outputs;
  DType type{};
  // Each input, and the result, is rounded to this type as if it had travelled in it. A type that
  // holds every value of `type` changes nothing.
  DType wire{};
  std::size_t count = 0;
  double divisor = 1;
  std::size_t own = 0;  // the input that `local` describes, before any rounding
  Probe local{};
  Probe reduced{};
  // Write past the cache where alignment allows. The stores are fenced before the call returns.
  // An output that is the input of the same index is in the cache already, and is written there.
  bool streaming = false;
  std::optional<DType> output_type{};  // if that is not `type`
};
void sum(const Sum& job);

void measure(const void* data, DType type, std::size_t count, Probe probe);

// The name of the instruction set in use, such as "AVX2".
const char* instruction_set();

}  // namespace brigade::cpu
