// Launches of compiled device code, which the simulation cannot run. In a rehearsal they do
// nothing, torch.cuda._sleep keeps its stream busy, and any other is reported by its name.
#include <cuda.h>
#include <cxxabi.h>

#include <unordered_map>

#include "simulation/machine.h"
#include "simulation/report.h"

using namespace brigade::simulation;

namespace {

// Libraries fill it as they are loaded, which must not start the machine.
struct Kernels {
  std::mutex mutex;
  std::unordered_map<const void*, const char*> names;
};
Kernels& kernels() {
  static auto* instance = new Kernels;
  return *instance;
}

std::string name_of_kernel(const void* function) {
  const std::lock_guard lock(kernels().mutex);
  const char* name = kernels().names.try_emplace(function, "a kernel").first->second;
  const std::unique_ptr<char, void (*)(void*)> plain(
      abi::__cxa_demangle(name, nullptr, nullptr, nullptr), std::free);
  return plain ? plain.get() : name;
}

cudaError_t launch_compiled(const void* function, void** arguments, cudaStream_t stream) {
  if (this_thread().rehearsing) return cudaSuccess;
  const std::string name = name_of_kernel(function);
  if (name.find("spin_kernel") == name.npos) {
    report("compiled device code", name.substr(0, 300) + " cannot be simulated");
    return noted(cudaErrorNoKernelImageForDevice);
  }
  const std::chrono::nanoseconds length(*static_cast<std::int64_t*>(arguments[0]) / 2);  // 2 GHz
  Locked machine;
  return Launch(machine, "sleep").queue(stream, [length, end = Clock::time_point()]() mutable {
    if (end == Clock::time_point()) end = Clock::now() + length;
    return Clock::now() >= end && std::exchange(end, {}) != Clock::time_point();
  });
}

// What stands between <<< and >>>.
struct Configuration {
  dim3 grid;
  dim3 block;
  std::size_t shared;
  cudaStream_t stream;
};
thread_local std::vector<Configuration> configurations;

}  // namespace

// What nvcc's code calls.
extern "C" {
void** __cudaRegisterFatBinary(void* /*code*/) {
  static void* handle;
  return &handle;
}
void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaRegisterVar() {}
void __cudaRegisterFunction(void** /*handle*/, const char* function, char*, const char* name) {
  const std::lock_guard lock(kernels().mutex);
  kernels().names[function] = name;
}
cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return cudaSuccess;
}
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, std::size_t shared,
                                     cudaStream_t stream) {
  configurations.push_back({grid, block, shared, stream});
  return 0;
}
cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, std::size_t* shared,
                                       cudaStream_t* stream) {
  const Configuration last = configurations.back();
  configurations.pop_back();
  std::tie(*grid, *block, *shared, *stream) =
      std::tie(last.grid, last.block, last.shared, last.stream);
  return cudaSuccess;
}
cudaError_t __cudaLaunchKernel(const void* kernel, dim3, dim3, void** arguments, std::size_t,
                               cudaStream_t stream) {
  return launch_compiled(kernel, arguments, stream);
}
}

cudaError_t cudaLaunchKernel(const void* function, dim3, dim3, void** arguments, std::size_t,
                             cudaStream_t stream) {
  return launch_compiled(function, arguments, stream);
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* function,
                                void** arguments) {
  return launch_compiled(function, arguments, config->stream);
}
cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  Locked machine;
  return Launch(machine, __func__).queue(stream, [=] {
    function(data);
    return true;
  });
}

// What a rehearsal asks about the kernel that it is about to launch.
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* /*function*/) {
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024;
  attributes->ptxVersion = attributes->binaryVersion = 80;
  attributes->numRegs = 32;
  return cudaSuccess;
}
cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                   std::size_t, unsigned) {
  *blocks = 2;
  return cudaSuccess;
}

// torch compiles some kernels as it runs, and launches them through the driver.
CUresult cuModuleLoadData(CUmodule*, const void*) { return CUDA_SUCCESS; }
CUresult cuModuleGetFunction(CUfunction*, CUmodule, const char*) { return CUDA_SUCCESS; }
CUresult cuLaunchKernel(CUfunction function, unsigned, unsigned, unsigned, unsigned, unsigned,
                        unsigned, unsigned, CUstream stream, void** arguments, void**) {
  const cudaError_t status = launch_compiled(function, arguments, stream);
  return status == cudaSuccess ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED;
}
