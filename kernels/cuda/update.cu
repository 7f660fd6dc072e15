// The optimizer's kernels. As in launch.cu, figures are merged in a fixed order.
#include "kernels/cuda/block.cuh"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/update_threads.h"

namespace brigade::cuda {
namespace {

template <class R, bool kMeasured>
__global__ void __launch_bounds__(kThreads) update(const __grid_constant__ Updates work) {
  __shared__ unsigned bins[2 * kBins];
  if constexpr (kMeasured) {
    if (threadIdx.x < 2 * kBins) bins[threadIdx.x] = 0;
    __syncthreads();
  }
  const auto count = [&](int bin) { atomicAdd(&bins[bin], 1U); };
  UpdateThread<R, kMeasured, decltype(count)> thread(work, blockIdx.x, threadIdx.x, count);
  thread.run();
  if constexpr (kMeasured) {
    BlockFigures& figures = work.figures[blockIdx.x];
    BRIGADE_UNROLL
    for (unsigned kind = 0; kind < BlockFigures::kKinds; ++kind) {
      const auto total =
          reduce_block(thread.tallies[kind], [](const auto& a, const auto& b) { return a + b; });
      if (threadIdx.x == 0) figures.of[kind] = total.statistics();
      __syncthreads();
    }
    if (threadIdx.x < 2 * kBins) figures.bins[threadIdx.x] = bins[threadIdx.x];
  }
}

__global__ void __launch_bounds__(kThreads) add_up(const __grid_constant__ Checksums work) {
  const std::uint64_t total = reduce_block(checksum_thread(work, blockIdx.x, threadIdx.x),
                                           [](std::uint64_t a, std::uint64_t b) { return a + b; });
  if (threadIdx.x == 0) work.sums[blockIdx.x] = total;
}

}  // namespace

cudaError_t launch(cudaStream_t stream, const Updates& work) {
  const bool measured = work.figures != nullptr;
  const auto kernel = work.items[0].type == DType::fp64
                          ? measured ? &update<double, true> : &update<double, false>
                      : measured ? &update<float, true>
                                 : &update<float, false>;
  return start(kernel, work.first_block[work.size], stream, work);
}

cudaError_t launch(cudaStream_t stream, const Checksums& work) {
  return start(&add_up, work.first_block[work.size], stream, work);
}

}  // namespace brigade::cuda
