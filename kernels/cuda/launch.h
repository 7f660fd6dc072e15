// The kernels' launches: all that nvcc compiles. Tests link a fake in their place.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/cuda/work.h"

namespace brigade::cuda {

// Runs first_block[size] blocks, and then, if it measures, one block for each segment, which
// merges that segment's statistics.
template <unsigned kCapacity>
cudaError_t launch(cudaStream_t stream, const Cast<kCapacity>& work);
cudaError_t launch(cudaStream_t stream, const Sum& work, unsigned blocks);
cudaError_t launch(cudaStream_t stream, const DeriveJob& job, unsigned blocks);
cudaError_t launch(cudaStream_t stream, const Spoil& work);
cudaError_t launch(cudaStream_t stream, const Updates& work);
cudaError_t launch(cudaStream_t stream, const Checksums& work);

}  // namespace brigade::cuda
