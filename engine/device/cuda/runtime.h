// Small things that every caller of the CUDA runtime needs.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <memory>
#include <optional>
#include <string>

namespace brigade::cuda {

// Throws an Error that says what was being done on which GPU, why it failed, and the cure.
void check(cudaError_t status, int gpu, const char* action);

// Throws unless this process can use that GPU.
void require_gpu(int gpu);

// "GPU-8f6c...", as nvidia-smi prints it.
std::string uuid_of(int gpu);

// Makes a GPU the calling thread's current one for a while. A failure shows in the next call.
//
// The destructor restores the driver's context, and not the runtime's device. A thread that has
// chosen no device reports device 0, and cudaSetDevice(0) would make a context on that GPU.
class Current {
 public:
  explicit Current(int gpu);
  Current(const Current&) = delete;
  Current& operator=(const Current&) = delete;
  ~Current();

 private:
  CUcontext previous_ = nullptr;
};

// Names a GPU's memory to another process of the same host.
struct SharedAddress {
  cudaIpcMemHandle_t allocation;
  std::size_t offset;
};
// Both return nothing where CUDA cannot share: if the memory is not from cudaMalloc, or if the
// opening GPU cannot reach the GPU that has the memory.
std::optional<SharedAddress> share(int gpu, const void* data);
std::shared_ptr<const std::byte> open_shared(int gpu, const SharedAddress& address);

inline cudaStream_t native(void* stream) { return static_cast<cudaStream_t>(stream); }

}  // namespace brigade::cuda
