#include "device/cuda/runtime.h"

#include <brigade/error.h>

#include "core/environment.h"
#include "core/text.h"

namespace brigade::cuda {
namespace {

std::string describe_version(int version) { return cat(version / 1000, ".", version % 1000 / 10); }

std::string describe_driver() {
  int version = 0;
  cudaDriverGetVersion(&version);
  if (version == 0) {
    return "No NVIDIA driver is loaded. Install one (in a container, pass --gpus all), or keep the "
           "tensors on the CPU.";
  }
  return cat("The driver supports CUDA ", describe_version(version),
             ", and brigade was built with ", describe_version(CUDART_VERSION),
             ". Update the driver, or build with that toolkit.");
}

std::string describe_visibility() {
  const auto visible = environment_variable("CUDA_VISIBLE_DEVICES");
  return visible ? cat("CUDA_VISIBLE_DEVICES is \"", *visible, "\"")
                 : "check nvidia-smi, and that CUDA_VISIBLE_DEVICES is not set to nothing";
}

std::string cure_for(cudaError_t status) {
  switch (status) {
    case cudaErrorInsufficientDriver:
    case cudaErrorStubLibrary:
    case cudaErrorUnsupportedPtxVersion:
      return describe_driver();
    case cudaErrorNoDevice:
      return cat("This process sees no GPU (", describe_visibility(),
                 "). Give it one, or keep the tensors on the CPU.");
    case cudaErrorNoKernelImageForDevice:
      return "brigade was built for other cards. Build it on this machine, or with "
             "CMAKE_CUDA_ARCHITECTURES unset.";
    case cudaErrorInvalidResourceHandle:
      return "Check that every stream given to brigade is alive and belongs to that GPU.";
    case cudaErrorMemoryAllocation:
      return "Free some of its memory, or use a smaller batch or model.";
    default:
      return "An earlier kernel on that GPU may be the cause; CUDA_LAUNCH_BLOCKING=1 finds it.";
  }
}

// From the driver, which is not linked, so that brigade also loads where there is none. Null then.
template <class Function>
Function* driver_function(const char* name) {
  void* found = nullptr;
#if CUDART_VERSION >= 12050
  cudaGetDriverEntryPointByVersion(name, &found, 12000, cudaEnableDefault, nullptr);
#else
  cudaGetDriverEntryPoint(name, &found, cudaEnableDefault, nullptr);
#endif
  return reinterpret_cast<Function*>(found);
}

}  // namespace

void check(cudaError_t status, int gpu, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or a program that shares this runtime would take the error for its own
  throw Error(cat("cannot ", action, " on cuda:", gpu, ": ", cudaGetErrorString(status), ". ",
                  cure_for(status)));
}

void require_gpu(int gpu) {
  int count = 0;
  check(cudaGetDeviceCount(&count), gpu, "work");
  if (gpu >= 0 && gpu < count) return;
  throw UsageError(cat("there is no cuda:", gpu, ": this process sees ", count,
                       count == 1 ? " GPU (" : " GPUs (", describe_visibility(),
                       "). Start no more ranks on a host than it has GPUs."));
}

std::string uuid_of(int gpu) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, gpu), gpu, "read the properties");
  std::string text = "GPU-";
  for (const char byte : properties.uuid.bytes) {
    constexpr std::string_view digits = "0123456789abcdef";
    text += {digits[byte >> 4 & 15], digits[byte & 15]};
    if (const auto at = text.size(); at == 12 || at == 17 || at == 22 || at == 27) text += '-';
  }
  return text;
}

std::optional<SharedAddress> share(int gpu, const void* data) {
  static auto* const find = driver_function<decltype(cuMemGetAddressRange)>("cuMemGetAddressRange");
  const Current current(gpu);
  const auto address = reinterpret_cast<CUdeviceptr>(data);
  CUdeviceptr base = 0;
  if (find == nullptr || find(&base, nullptr, address) != CUDA_SUCCESS) return std::nullopt;
  SharedAddress shared{{}, address - base};
  if (cudaIpcGetMemHandle(&shared.allocation, reinterpret_cast<void*>(base)) == cudaSuccess) {
    return shared;
  }
  cudaGetLastError();
  return std::nullopt;
}

std::shared_ptr<const std::byte> open_shared(int gpu, const SharedAddress& address) {
  const Current current(gpu);
  void* base = nullptr;
  if (cudaIpcOpenMemHandle(&base, address.allocation, cudaIpcMemLazyEnablePeerAccess) !=
      cudaSuccess) {
    cudaGetLastError();
    return nullptr;
  }
  return {static_cast<std::byte*>(base) + address.offset, [=](const std::byte*) {
            const Current closing(gpu);
            cudaIpcCloseMemHandle(base);
          }};
}

Current::Current(int gpu) {
  static auto* const get = driver_function<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  if (get != nullptr) get(&previous_);
  cudaSetDevice(gpu);
}

Current::~Current() {
  static auto* const set = driver_function<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
  if (set != nullptr) set(previous_);
}

}  // namespace brigade::cuda
