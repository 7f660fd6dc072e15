// CUDA's allocations, copies and fills.
#include <cuda.h>
#include <sys/prctl.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cstring>

#include "simulation/machine.h"

using namespace brigade::simulation;

namespace {

cudaError_t allocate(Machine& machine, void** data, std::size_t bytes, int gpu) {
  Counts& counts = machine.counts();
  ++counts.allocations;
  const bool fits = gpu == pinned || bytes <= machine.trouble.memory;
  const auto allocation = fits ? machine.memory.allocate(gpu, bytes) : nullptr;
  if (!allocation) return noted(cudaErrorMemoryAllocation);
  *data = reinterpret_cast<void*>(allocation->address);
  if (gpu != pinned) counts.peak_bytes = std::max(counts.peak_bytes, counts.bytes += bytes);
  ++machine.live_objects;
  return cudaSuccess;
}

std::shared_ptr<Allocation> allocation_at(Machine& machine, void* data) {
  auto allocation = machine.memory.find(data);
  const bool starts = allocation && allocation->address == reinterpret_cast<std::uintptr_t>(data);
  return starts ? allocation : nullptr;
}

void release(Machine& machine, const Allocation& allocation, const char* by) {
  if (allocation.gpu != pinned) machine.gpus[allocation.gpu].counts.bytes -= allocation.size;
  machine.memory.forget(reinterpret_cast<void*>(allocation.address), by);
  --machine.live_objects;
}

// It waits for all of a GPU's work. Another GPU's may still be using the memory.
cudaError_t free_when_idle(Locked& machine, void* data, const char* by) {
  ++machine->counts().waits;
  if (data == nullptr) return cudaSuccess;
  const auto allocation = allocation_at(*machine, data);
  if (!allocation) return noted(cudaErrorInvalidValue);
  const int gpu = allocation->gpu == pinned ? machine->gpu() : allocation->gpu;
  machine.drain(gpu);
  const Access all{allocation, allocation->address, allocation->address + allocation->size, true};
  Memory::check_order(all, {by, gpu}, machine->host, machine->host);
  release(*machine, *allocation, by);
  return cudaSuccess;
}

// What a cudaIpcMemHandle_t holds.
struct Shared {
  pid_t process;
  const std::byte* bytes;
  std::size_t size;
};

}  // namespace

cudaError_t cudaMalloc(void** data, std::size_t bytes) {
  SIMULATION_ENTER(machine);
  return allocate(*machine, data, bytes, machine->gpu());
}
cudaError_t cudaHostAlloc(void** data, std::size_t bytes, unsigned /*flags*/) {
  SIMULATION_ENTER(machine);
  return allocate(*machine, data, bytes, pinned);
}
cudaError_t cudaMallocHost(void** data, std::size_t bytes) { return cudaHostAlloc(data, bytes, 0); }
cudaError_t cudaHostRegister(void* data, std::size_t bytes, unsigned /*flags*/) {
  SIMULATION_ENTER(machine);
  ++machine->counts().allocations;
  ++machine->live_objects;
  machine->memory.pin(data, bytes);
  return cudaSuccess;
}

cudaError_t cudaFree(void* data) {
  SIMULATION_ENTER(machine);
  return free_when_idle(machine, data, __func__);
}
cudaError_t cudaFreeHost(void* data) {
  SIMULATION_ENTER(machine);
  return free_when_idle(machine, data, __func__);
}
cudaError_t cudaHostUnregister(void* data) { return cudaFreeHost(data); }

// In a stream's order, an allocation and a free each count as a write.
cudaError_t cudaMallocAsync(void** data, std::size_t bytes, cudaStream_t stream) {
  SIMULATION_ENTER(machine);
  CUstream_st& on = machine->stream(stream);
  if (const cudaError_t status = allocate(*machine, data, bytes, on.gpu)) return status;
  Launch launch(machine, __func__);
  launch.writes(*data, bytes);
  launch.queue_on(on, [] { return true; });
  return cudaSuccess;
}
cudaError_t cudaFreeAsync(void* data, cudaStream_t stream) {
  SIMULATION_ENTER(machine);
  const auto allocation = allocation_at(*machine, data);
  if (!allocation) return noted(cudaErrorInvalidValue);
  Launch launch(machine, __func__);
  launch.writes(data, allocation->size);
  launch.queue_on(machine->stream(stream), [] { return true; });
  release(*machine, *allocation, __func__);
  return cudaSuccess;
}

// There are no pools behind those two, so these have nothing to set or to tell.
cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t* pool, int /*gpu*/) {
  static char handle;
  *pool = reinterpret_cast<cudaMemPool_t>(&handle);
  return cudaSuccess;
}
cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t, cudaMemPoolAttr, void* value) {
  *static_cast<std::uint64_t*>(value) = 0;
  return cudaSuccess;
}
cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t, cudaMemPoolAttr, void*) { return cudaSuccess; }
cudaError_t cudaMemPoolTrimTo(cudaMemPool_t, std::size_t) { return cudaSuccess; }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* data) {
  SIMULATION_ENTER(machine);
  *attributes = {};
  const auto allocation = machine->memory.find(data);
  if (!allocation) return cudaSuccess;
  attributes->type = allocation->gpu == pinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
  attributes->device = std::max(allocation->gpu, 0);
  attributes->devicePointer = const_cast<void*>(data);
  return cudaSuccess;
}

// brigade asks for it by the name that it has without cuda.h's macro.
extern "C" CUresult address_range(CUdeviceptr* base, std::size_t* size,
                                  CUdeviceptr address) __asm__("cuMemGetAddressRange");
CUresult address_range(CUdeviceptr* base, std::size_t* size, CUdeviceptr address) {
  const auto allocation = Locked()->memory.find(reinterpret_cast<void*>(address));
  if (!allocation) return CUDA_ERROR_NOT_FOUND;
  *base = allocation->address;
  if (size != nullptr) *size = allocation->size;
  return CUDA_SUCCESS;
}

// Another process gets the bytes as they are when it opens them, and cannot write them back.
cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* data) {
  SIMULATION_ENTER(machine);
  const auto allocation = allocation_at(*machine, data);
  if (!allocation || allocation->gpu == pinned) return noted(cudaErrorInvalidValue);
  prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);  // or only root could read them
  const Shared shared{getpid(), allocation->bytes.get(), allocation->size};
  std::memcpy(handle, &shared, sizeof shared);
  return cudaSuccess;
}
cudaError_t cudaIpcOpenMemHandle(void** data, cudaIpcMemHandle_t handle, unsigned /*flags*/) {
  SIMULATION_ENTER(machine);
  Shared shared{};
  std::memcpy(&shared, &handle, sizeof shared);
  if (shared.process == getpid()) return noted(cudaErrorDeviceUninitialized);
  if (const cudaError_t status = allocate(*machine, data, shared.size, machine->gpu()))
    return status;
  const auto allocation = machine->memory.find(*data);
  allocation->read_only = true;
  const iovec here{allocation->bytes.get(), shared.size};
  const iovec there{const_cast<std::byte*>(shared.bytes), shared.size};
  const auto read = process_vm_readv(shared.process, &here, 1, &there, 1, 0);
  if (std::cmp_equal(read, shared.size)) return cudaSuccess;
  release(*machine, *allocation, __func__);
  return noted(cudaErrorMapBufferObjectFailed);
}
cudaError_t cudaIpcCloseMemHandle(void* data) { return cudaFree(data); }

cudaError_t cudaMemsetAsync(void* data, int value, std::size_t bytes, cudaStream_t stream) {
  if (this_thread().rehearsing || bytes == 0) return cudaSuccess;
  Locked machine;
  Launch launch(machine, __func__);
  void* to = launch.writes(data, bytes);
  return launch.queue(
      stream, [=] { return std::memset(to, value, bytes) != nullptr; }, __func__);
}
cudaError_t cudaMemset(void* data, int value, std::size_t bytes) {
  return cudaMemsetAsync(data, value, bytes, nullptr);
}

// As in CUDA, host memory that is not pinned is read during the call, and a copy to it blocks.
cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  Locked machine;
  const Memory& memory = machine->memory;
  if (this_thread().rehearsing && !memory.is_device_address(to)) throw CannotRehearse{};
  if (this_thread().rehearsing || bytes == 0) return cudaSuccess;
  const auto paged = [&](const void* data) {
    return !memory.is_device_address(data) && !memory.find(data);
  };
  const bool blocks = paged(to);
  Launch launch(machine, __func__);
  std::shared_ptr<std::string> staged;
  if (paged(from)) staged = std::make_shared<std::string>(static_cast<const char*>(from), bytes);
  const void* source = staged ? staged->data() : launch.reads(from, bytes);
  void* destination = blocks ? to : launch.writes(to, bytes);
  const auto copy = [destination, source, bytes, staged] {
    return std::memmove(destination, source, bytes) != nullptr;
  };
  const cudaError_t status = launch.queue(stream, copy, __func__);
  if (status != cudaSuccess || !blocks) return status;
  ++machine->counts().waits;
  return machine.wait(machine->record(machine->stream(stream)));
}
cudaError_t cudaMemcpy(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind) {
  const cudaError_t status = cudaMemcpyAsync(to, from, bytes, kind, nullptr);
  return status != cudaSuccess ? status : cudaStreamSynchronize(nullptr);
}
cudaError_t cudaMemcpyPeerAsync(void* to, int /*to_gpu*/, const void* from, int /*from_gpu*/,
                                std::size_t bytes, cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream);
}
