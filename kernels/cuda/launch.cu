// Statistics are deterministic: threads, then blocks, are merged in a fixed order, and atomics
// only count.
#include "kernels/cuda/launch.h"

#include "kernels/cuda/block.cuh"
#include "kernels/cuda/threads.h"

namespace brigade::cuda {
namespace {

// As many blocks as share a multiprocessor's 65536 registers without spilling any.
template <class In, bool kMeasured>
constexpr int kResident = !kMeasured       ? 4
                          : sizeof(In) < 8 ? 3
                                           : 2;

template <class In, bool kMeasured, unsigned kCapacity>
__global__ void __launch_bounds__(kThreads, kResident<In, kMeasured>)
    cast(const __grid_constant__ Cast<kCapacity> work) {
  const auto mine = cast_thread<In, kMeasured>(work, blockIdx.x, threadIdx.x);
  if constexpr (kMeasured) {
    const auto total = reduce_block(mine, [](const auto& a, const auto& b) { return a + b; });
    if (threadIdx.x == 0) work.partials[blockIdx.x] = total.statistics();
  }
}

template <unsigned kCapacity>
__global__ void __launch_bounds__(kThreads) merge(const __grid_constant__ Cast<kCapacity> work) {
  const Statistics total = reduce_block(merge_thread(work, blockIdx.x, threadIdx.x),
                                        [](Statistics a, const Statistics& b) {
                                          a.merge(b);
                                          return a;
                                        });
  if (threadIdx.x == 0) work.results[blockIdx.x] = total;
}

template <class T>
__global__ void __launch_bounds__(kThreads) sum(const Sum work) {
  sum_thread<T>(work, std::uint64_t{blockIdx.x} * kThreads + threadIdx.x,
                std::uint64_t{gridDim.x} * kThreads);
}

template <class R>
struct Derive {
  DeriveJob job;
  AdamTerms<R> terms;
};

template <class R>
__global__ void __launch_bounds__(kThreads) derive(const __grid_constant__ Derive<R> work) {
  static_assert(2 * kBins <= kThreads);
  __shared__ unsigned counts[2 * kBins];
  if (threadIdx.x < 2 * kBins) counts[threadIdx.x] = 0;
  __syncthreads();
  derive_elements(work.job, work.terms, std::size_t{blockIdx.x} * kThreads + threadIdx.x,
                  std::size_t{gridDim.x} * kThreads, [&](int bin) { atomicAdd(&counts[bin], 1U); });
  __syncthreads();
  if (threadIdx.x >= 2 * kBins || counts[threadIdx.x] == 0) return;
  atomicAdd(reinterpret_cast<unsigned long long*>(work.job.histograms) + threadIdx.x,
            static_cast<unsigned long long>(counts[threadIdx.x]));
}

__global__ void __launch_bounds__(kThreads) spoil(const Spoil work) {
  spoil_thread(work, threadIdx.x);
}

}  // namespace

template <unsigned kCapacity>
cudaError_t launch(cudaStream_t stream, const Cast<kCapacity>& work) {
  const bool measured = work.measure != Measure::nothing;
  const auto kernel = with_type(work.source_type, [&]<class In>(In) {
    return measured ? &cast<In, true, kCapacity> : &cast<In, false, kCapacity>;
  });
  const cudaError_t status = start(kernel, work.first_block[work.size], stream, work);
  if (status != cudaSuccess || !measured) return status;
  return start(&merge<kCapacity>, work.size, stream, work);
}
template cudaError_t launch(cudaStream_t, const Cast<kFewSegments>&);
template cudaError_t launch(cudaStream_t, const Cast<kManySegments>&);

cudaError_t launch(cudaStream_t stream, const Sum& work, unsigned blocks) {
  return start(with_type(work.type, []<class T>(T) { return &sum<T>; }), blocks, stream, work);
}

cudaError_t launch(cudaStream_t stream, const DeriveJob& job, unsigned blocks) {
  if (job.moments.type == DType::fp64) {
    return start(&derive<double>, blocks, stream, {job, job.moments.terms<double>()});
  }
  return start(&derive<float>, blocks, stream, {job, job.moments.terms<float>()});
}

cudaError_t launch(cudaStream_t stream, const Spoil& work) {
  return start(&spoil, 1, stream, work);
}

}  // namespace brigade::cuda
