// The one loop that packing, summing and measuring are all cases of.
#pragma once

#include "kernels/cpu/kernels.h"

namespace brigade::cpu {

// Every output = (inputs[0] + inputs[1] + ...) / divisor. The fields mean what they do in Sum.
struct Pass {
  std::span<const void* const> inputs;
  std::span<void* const> outputs;
  DType input_type{};
  DType output_type{};
  DType wire = DType::fp64;  // fp64 wherever the wire loses nothing
  std::size_t count = 0;
  double divisor = 1;
  std::size_t own = 0;
  Probe local{};
  Probe reduced{};
  bool streaming = false;
  bool verbatim = false;  // one input and no arithmetic: the output, if there is one, is a copy
};

// Does as many leading elements as suit the machine's vectors, and returns their number.
std::size_t run_vectors(const Pass& pass);

// Does the elements from `first` on, on any machine.
void run_scalars(const Pass& pass, std::size_t first);

}  // namespace brigade::cpu
