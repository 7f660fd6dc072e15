// Arithmetic on a GPU's memory, with the same results as kernels/cpu. Every call queues its work on
// a stream of the current device and returns.
#pragma once

#include <cuda_runtime_api.h>

#include <span>

#include "kernels/cuda/work.h"

namespace brigade::cuda {

// destination[offset + i] = source[i] / divisor, in one launch for up to kManySegments tensors.
// A source may be its own place in the destination, if the types are equal.
struct CastJob {
  std::span<const Segment> segments;  // sorted by offset
  DType source_type{};
  void* destination = nullptr;  // null: each source is cast in place
  DType destination_type{};
  double divisor = 1;
  // Unless this is 0, the gaps between the segments are zeroed, and so is the rest up to this
  // element.
  std::uint64_t zero_until = 0;

  Measure measure = Measure::nothing;
  double eps = 0;
  const float* eps_factor = nullptr;  // in device memory; null or 0 counts as 1
  Statistics* partials = nullptr;     // device memory for kMostBlocks, which this stream alone uses
  Statistics* results = nullptr;      // one for each segment
};
cudaError_t cast(cudaStream_t stream, const CastJob& job);

// output = (inputs[0] + inputs[1] + ...) / divisor, added in that order and rounded once. The
// inputs are evenly spaced, as any two are. The output may be one of them.
cudaError_t sum(cudaStream_t stream, std::span<const void* const> inputs, void* output, DType type,
                std::uint64_t count, double divisor);

cudaError_t derive(cudaStream_t stream, const DeriveJob& job);

// update() and checksums() write one result for each block, and the host merges the results. An
// item of `count` elements has results_for(count) consecutive blocks.
constexpr std::uint64_t kResultElements = 1 << 16;
constexpr std::uint64_t results_for(std::uint64_t count) {
  return (count + kResultElements - 1) / kResultElements;
}

// `figures` may be null. The jobs must not share any memory that they write.
cudaError_t update(cudaStream_t stream, std::span<const Update> jobs, BlockFigures* figures,
                   double eps);
cudaError_t checksums(cudaStream_t stream, std::span<const Sample> samples, std::uint64_t* sums);

}  // namespace brigade::cuda
