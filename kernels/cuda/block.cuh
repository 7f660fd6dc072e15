// What the files that nvcc compiles have in common.
#pragma once

#include <cuda_runtime_api.h>

#include <cub/block/block_reduce.cuh>

#include "kernels/cuda/work.h"

namespace brigade::cuda {

// The result is thread 0's. The threads must synchronise between two calls for one type.
template <class Value, class Merge>
__device__ Value reduce_block(Value mine, Merge merge) {
  using Reduce = cub::BlockReduce<Value, kThreads>;
  __shared__ typename Reduce::TempStorage storage;
  return Reduce(storage).Reduce(mine, merge);
}

// Unlike <<<>>> with cudaGetLastError, this reports no earlier call's error as its own.
template <class Work>
cudaError_t start(void (*kernel)(Work), unsigned blocks, cudaStream_t stream, const Work& work) {
  if (blocks == 0) return cudaSuccess;
  void* argument = const_cast<Work*>(&work);
  return cudaLaunchKernel(kernel, blocks, kThreads, &argument, 0, stream);
}

}  // namespace brigade::cuda
