// CUDA's devices, contexts, errors and versions, with what torch needs of the driver and of NVML.
#include <cuda.h>
#include <dlfcn.h>

#include <array>
#include <cstring>

#include "simulation/machine.h"

using namespace brigade::simulation;

namespace {

constexpr std::size_t card_memory = std::size_t{16} << 30;

// A context is the address of its GPU's entry.
std::array<char, 64> context_handles;
CUcontext context_of(int gpu) { return reinterpret_cast<CUcontext>(&context_handles.at(gpu)); }

cudaDeviceProp properties_of(const Settings& settings, int gpu) {
  const int card = settings.visible.at(gpu);
  cudaDeviceProp properties{};
  std::strcpy(properties.name, "Simulated GPU");
  std::memset(&properties.uuid, 0xa0 + card, sizeof properties.uuid);
  if (const std::size_t host = host_hash(); settings.whole_run) {
    std::memcpy(properties.uuid.bytes + 8, &host, sizeof host);
  }
  properties.pciBusID = 1 + card;
  properties.totalGlobalMem = card_memory;
  // The rest is an A100's.
  properties.major = 8;
  properties.multiProcessorCount = 108;
  properties.warpSize = 32;
  properties.maxThreadsPerBlock = properties.maxThreadsDim[0] = properties.maxThreadsDim[1] = 1024;
  properties.maxThreadsDim[2] = 64;
  properties.maxGridSize[0] = INT32_MAX;
  properties.maxGridSize[1] = properties.maxGridSize[2] = 65535;
  properties.maxThreadsPerMultiProcessor = 2048;
  properties.maxBlocksPerMultiProcessor = 32;
  properties.regsPerBlock = properties.regsPerMultiprocessor = 65536;
  properties.sharedMemPerBlock = 48 << 10;
  properties.sharedMemPerBlockOptin = properties.sharedMemPerMultiprocessor = 163 << 10;
  properties.l2CacheSize = 40 << 20;
  properties.unifiedAddressing = properties.canMapHostMemory = 1;
  return properties;
}

bool exists(const Machine& machine, int gpu) { return gpu >= 0 && gpu < machine.gpu_count(); }

}  // namespace

// Errors and versions.

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorMemoryAllocation:
      return "out of memory";
    case cudaErrorInvalidDevice:
      return "invalid device ordinal";
    case cudaErrorInitializationError:
      return "initialization error";
    case cudaErrorInvalidResourceHandle:
      return "invalid resource handle";
    case cudaErrorIllegalAddress:
      return "an illegal memory access was encountered";
    case cudaErrorAssert:
      return "device-side assert triggered";
    case cudaErrorNoKernelImageForDevice:
      return "simulated GPUs cannot run compiled device code";
    default:
      return "a simulated failure";
  }
}
const char* cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }
cudaError_t cudaGetLastError() { return std::exchange(this_thread().last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return this_thread().last_error; }

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}
cudaError_t cudaDriverGetVersion(int* version) {
  // torch asks before it forks, so a whole run must not start the machine here.
  const bool old =
      !variable("SIMULATED_GPUS") && Locked()->trouble.driver == cudaErrorInsufficientDriver;
  *version = old ? 11080 : CUDART_VERSION;
  return cudaSuccess;
}

// Devices.

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 0;
  SIMULATION_ENTER(machine, std::defer_lock);
  *count = machine->gpu_count();
  return cudaSuccess;
}
cudaError_t cudaGetDevice(int* gpu) {
  SIMULATION_ENTER(machine, std::defer_lock);
  *gpu = std::max(this_thread().gpu, 0);
  return cudaSuccess;
}
cudaError_t cudaSetDevice(int gpu) {
  SIMULATION_ENTER(machine);
  if (!exists(*machine, gpu)) return noted(cudaErrorInvalidDevice);
  machine->contexts.insert(this_thread().gpu = gpu);
  return cudaSuccess;
}
cudaError_t cudaDeviceSynchronize() {
  SIMULATION_ENTER(machine);
  ++machine->counts().waits;
  return machine.drain(machine->gpu());
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int gpu) {
  SIMULATION_ENTER(machine, std::defer_lock);
  if (!exists(*machine, gpu)) return noted(cudaErrorInvalidDevice);
  *properties = properties_of(machine->settings, gpu);
  return cudaSuccess;
}
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int gpu) {
  cudaDeviceProp card{};
  if (const cudaError_t status = cudaGetDeviceProperties(&card, gpu)) return status;
  std::map<cudaDeviceAttr, int> known{
      {cudaDevAttrComputeCapabilityMajor, card.major},
      {cudaDevAttrMultiProcessorCount, card.multiProcessorCount},
      {cudaDevAttrWarpSize, card.warpSize},
      {cudaDevAttrMaxThreadsPerBlock, card.maxThreadsPerBlock},
      {cudaDevAttrMaxGridDimX, card.maxGridSize[0]},
      {cudaDevAttrMaxThreadsPerMultiProcessor, card.maxThreadsPerMultiProcessor},
      {cudaDevAttrMaxRegistersPerBlock, card.regsPerBlock},
      {cudaDevAttrMaxRegistersPerMultiprocessor, card.regsPerMultiprocessor},
      {cudaDevAttrMaxSharedMemoryPerBlock, card.sharedMemPerBlock},
      {cudaDevAttrClockRate, 2'000'000},
      {cudaDevAttrMemoryPoolsSupported, 1}};
  *value = known[attribute];
  return cudaSuccess;
}
cudaError_t cudaDeviceGetPCIBusId(char* id, int length, int gpu) {
  cudaDeviceProp card{};
  const cudaError_t status = cudaGetDeviceProperties(&card, gpu);
  std::snprintf(id, length, "0000:%02x:00.0", card.pciBusID);
  return status;
}
cudaError_t cudaDeviceCanAccessPeer(int* can, int /*gpu*/, int /*peer*/) {
  *can = 0;
  return cudaSuccess;
}
cudaError_t cudaMemGetInfo(std::size_t* free, std::size_t* total) {
  SIMULATION_ENTER(machine);
  *total = card_memory;
  *free = card_memory - std::min(card_memory, machine->counts().bytes);
  return cudaSuccess;
}
cudaError_t cudaProfilerStart() { return cudaSuccess; }
cudaError_t cudaProfilerStop() { return cudaSuccess; }

// The driver.

#if CUDART_VERSION >= 12050
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function,
                                             unsigned /*version*/,
#else
cudaError_t cudaGetDriverEntryPoint(const char* name, void** function,
#endif
                                             unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(RTLD_DEFAULT, name);
  const auto unsupported = +[] { return CUDA_ERROR_NOT_SUPPORTED; };
  if (*function == nullptr) *function = reinterpret_cast<void*>(unsupported);
  if (result != nullptr) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

// If it worked, NVRTC would go on to use private tables of the driver.
CUresult cuInit(unsigned /*flags*/) { return CUDA_ERROR_NO_DEVICE; }

CUresult cuGetErrorString(CUresult /*error*/, const char** text) {
  *text = "the simulated driver lacks that function";
  return CUDA_SUCCESS;
}
CUresult cuDeviceGet(CUdevice* device, int gpu) {
  *device = gpu;
  return CUDA_SUCCESS;
}
CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = this_thread().gpu < 0 ? nullptr : context_of(this_thread().gpu);
  return CUDA_SUCCESS;
}
CUresult cuCtxSetCurrent(CUcontext context) {
  const auto* handle = reinterpret_cast<char*>(context);
  this_thread().gpu = context == nullptr ? -1 : static_cast<int>(handle - context_handles.data());
  return CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxGetState(CUdevice gpu, unsigned* flags, int* active) {
  const Locked machine;
  *flags = 0;
  *active = machine.refusal() == cudaSuccess && machine->contexts.contains(gpu) ? 1 : 0;
  return CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice gpu) {
  Locked()->contexts.insert(gpu);
  *context = context_of(gpu);
  return CUDA_SUCCESS;
}

// NVML, by which torch counts the cards without starting CUDA, and so keeps a fork possible.
extern "C" {
int nvmlInit() { return 0; }
int nvmlInit_v2() { return 0; }
int nvmlShutdown() { return 0; }
int nvmlDeviceGetCount_v2(int* count) {
  *count = cards();
  return 0;
}

// torch insists that these exist, and does without their answers.
#define SIMULATION_UNSUPPORTED(name) \
  int name() { return 3; }
SIMULATION_UNSUPPORTED(nvmlDeviceGetComputeRunningProcesses)
SIMULATION_UNSUPPORTED(nvmlDeviceGetGpuFabricInfoV)
SIMULATION_UNSUPPORTED(nvmlDeviceGetHandleByPciBusId_v2)
SIMULATION_UNSUPPORTED(nvmlDeviceGetNvLinkRemoteDeviceType)
SIMULATION_UNSUPPORTED(nvmlDeviceGetNvLinkRemotePciInfo_v2)
SIMULATION_UNSUPPORTED(nvmlSystemGetCudaDriverVersion_v2)
}
