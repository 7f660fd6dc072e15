#include <cuda.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <thread>
#include <utility>
#include <vector>

#include "cuda/fake_machine.h"

// As on a GPU, one that was never recorded has passed, and a wait holds the record of its time.
struct CUevent_st {
  int gpu = 0;
  std::shared_ptr<bool> passed = std::make_shared<bool>(true);
  bool timed = false;
  std::shared_ptr<std::chrono::steady_clock::time_point> time{};
};

namespace brigade::fake {
namespace {

Machine& machine() {
  static auto* instance = new Machine;  // a thread that the engine gave up on may outlive main
  return *instance;
}

// A context is the address of its GPU's entry.
std::array<char, 8> context_handles;

struct Thread {
  int gpu = -1;  // it has no context
  bool counted = false;
};
thread_local Thread this_thread;

CUresult get_context(CUcontext* context) {
  const int gpu = this_thread.gpu;
  *context = gpu < 0 ? nullptr : reinterpret_cast<CUcontext>(&context_handles.at(gpu));
  return CUDA_SUCCESS;
}

CUresult set_context(CUcontext context) {
  const auto* handle = reinterpret_cast<char*>(context);
  this_thread.gpu = context == nullptr ? -1 : static_cast<int>(handle - context_handles.data());
  return CUDA_SUCCESS;
}

bool idle(const Machine& machine, int gpu) {
  const auto rests = [&](const CUstream_st& s) { return s.gpu != gpu || s.queue.empty(); };
  return std::ranges::all_of(machine.streams, rests) &&
         std::ranges::all_of(machine.default_streams, [&](auto& s) { return rests(s.second); });
}

cudaError_t allocate(void** data, std::size_t bytes, bool on_host) {
  const Locked machine;
  if (machine->fails(on_host ? "cudaHostAlloc" : "cudaMalloc")) return cudaErrorUnknown;
  const int gpu = on_host ? -1 : machine->gpu();
  Counts& counts = machine->counts();
  ++counts.allocations;
  if (gpu >= 0 && bytes > machine->trouble.memory) return cudaErrorMemoryAllocation;
  *data = std::memset(operator new (bytes, std::align_val_t{256}), 0x7b, bytes);
  machine->allocations[static_cast<char*>(*data)] = {bytes, gpu};
  if (!on_host) counts.peak_bytes = std::max(counts.peak_bytes, counts.bytes += bytes);
  ++machine->live_objects;
  return cudaSuccess;
}

cudaError_t free(void* data) {
  cudaDeviceSynchronize();
  const Locked machine;
  const auto entry = machine->allocations.extract(static_cast<char*>(data));
  if (!entry) return cudaErrorInvalidValue;
  machine->counts_by_gpu[entry.mapped().second].bytes -= entry.mapped().first;
  operator delete (data, std::align_val_t{256});
  --machine->live_objects;
  return cudaSuccess;
}

}  // namespace

int Machine::gpu() {
  if (this_thread.gpu < 0) contexts.insert(this_thread.gpu = 0);
  return this_thread.gpu;
}

Counts& Machine::counts() {
  Counts& counts = counts_by_gpu[gpu()];
  if (!std::exchange(this_thread.counted, true)) ++counts.threads;
  return counts;
}

bool Machine::fails(const std::string& function) {
  if (this_thread.gpu < 0 || this_thread.gpu != trouble.failing_gpu) return false;
  return ++calls[function] >= trouble.failing_call && function == trouble.failing_function;
}

CUstream_st& Machine::stream(cudaStream_t handle) {
  return handle != nullptr ? *handle
                           : default_streams.try_emplace(gpu(), CUstream_st{gpu()}).first->second;
}

cudaError_t Machine::enqueue(cudaStream_t handle, Work work) {
  if (stream(handle).gpu != gpu()) return cudaErrorInvalidResourceHandle;
  stream(handle).queue.push_back(std::move(work));
  return cudaSuccess;
}

cudaError_t Machine::launch(const std::string& function, cudaStream_t handle, Work work) {
  ++counts().launches;
  return fails(function) ? cudaErrorUnknown : enqueue(handle, std::move(work));
}

bool Machine::run_until(const std::function<bool()>& goal) {
  std::vector<CUstream_st*> order;
  for (auto& stream : streams) order.push_back(&stream);
  for (auto& [gpu, stream] : default_streams) order.push_back(&stream);
  std::shuffle(order.begin(), order.end(), random);
  const auto step = [](CUstream_st* stream) {
    if (stream->queue.empty() || !stream->queue.front()()) return false;
    stream->queue.pop_front();
    return true;
  };
  while (!goal()) {
    if (std::ranges::none_of(order, step)) return false;
  }
  return true;
}

Locked::Locked() : machine_(machine()), lock_(machine_.mutex) {}

void Locked::wait(const std::function<bool()>& goal) {
  ++machine_.counts().waits;
  while (!machine_.run_until(goal)) {
    lock_.unlock();
    std::this_thread::sleep_for(std::chrono::microseconds(50));
    lock_.lock();
  }
}

bool Locked::wait_for_peers(const std::function<bool()>& goal) {
  for (const int ended = machine_.troubles_ended; !goal();) {
    if (machine_.troubles_ended != ended) return false;
    lock_.unlock();
    std::this_thread::sleep_for(std::chrono::microseconds(200));
    lock_.lock();
  }
  return true;
}

Troubled::Troubled(const Trouble& trouble) {
  const Locked machine;
  machine->trouble = trouble;
  machine->calls.clear();
}
Troubled::~Troubled() {
  const Locked machine;
  machine->trouble = {};
  ++machine->troubles_ended;
}
Frozen::Frozen() { ++Locked()->frozen; }
Frozen::~Frozen() { --Locked()->frozen; }
void span_processes(const std::string& folder) { Locked()->folder = folder; }
Calls calls() { return Locked()->calls; }
ncclConfig_t last_config() { return Locked()->last_config; }
Counts counts(int gpu) { return Locked()->counts_by_gpu[gpu]; }
void reset_peak(int gpu) { Locked()->counts_by_gpu[gpu].peak_bytes = 0; }
std::set<int> take_contexts() { return std::exchange(Locked()->contexts, {}); }
std::shared_ptr<void> occupy(cudaStream_t stream) {
  auto held = std::make_shared<char>();
  Locked()->stream(stream).queue.emplace_back(
      [weak = std::weak_ptr(held)] { return weak.expired(); });
  return held;
}
int live_objects() { return Locked()->live_objects; }

}  // namespace brigade::fake

using brigade::fake::Locked;
using brigade::fake::this_thread;

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorMemoryAllocation ? "out of memory" : "a fake failure";
}
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* /*mode*/) {
  return cudaSuccess;
}
cudaError_t cudaStreamIsCapturing(cudaStream_t /*stream*/, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return Locked()->fails(__func__) ? cudaErrorUnknown : cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = 11080;
  return cudaSuccess;
}
#if CUDART_VERSION >= 12050
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function,
                                             unsigned /*version*/,
#else
cudaError_t cudaGetDriverEntryPoint(const char* name, void** function,
#endif
                                             unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* /*result*/) {
  *function = std::strcmp(name, "cuCtxGetCurrent") == 0
                  ? reinterpret_cast<void*>(brigade::fake::get_context)
                  : reinterpret_cast<void*>(brigade::fake::set_context);
  return cudaSuccess;
}
cudaError_t cudaGetDeviceCount(int* count) {
  const Locked machine;
  *count = machine->trouble.gpus;
  return machine->trouble.driver;
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int gpu) {
  if (Locked()->fails(__func__)) return cudaErrorUnknown;
  *properties = {};
  std::strcpy(properties->name, "a fake GPU");
  std::memset(&properties->uuid, 0xa0 + gpu, sizeof properties->uuid);
  return cudaSuccess;
}
cudaError_t cudaGetDevice(int* gpu) {
  *gpu = std::max(this_thread.gpu, 0);
  return cudaSuccess;
}
cudaError_t cudaSetDevice(int gpu) {
  Locked()->contexts.insert(this_thread.gpu = gpu);
  return cudaSuccess;
}
cudaError_t cudaDeviceSynchronize() {
  Locked machine;
  machine.wait([&] { return brigade::fake::idle(*machine.operator->(), machine->gpu()); });
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** data, std::size_t bytes) {
  return brigade::fake::allocate(data, bytes, false);
}
cudaError_t cudaHostAlloc(void** data, std::size_t bytes, unsigned /*flags*/) {
  return brigade::fake::allocate(data, bytes, true);
}
cudaError_t cudaFree(void* data) { return brigade::fake::free(data); }
cudaError_t cudaFreeHost(void* data) { return brigade::fake::free(data); }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* data) {
  const Locked machine;
  if (machine->fails(__func__)) return cudaErrorUnknown;
  *attributes = {};
  auto found = machine->allocations.upper_bound(static_cast<const char*>(data));
  if (found == machine->allocations.begin()) return cudaSuccess;
  const auto [bytes, gpu] = (--found)->second;
  if (data >= found->first + bytes) return cudaSuccess;
  attributes->type = gpu >= 0 ? cudaMemoryTypeDevice : cudaMemoryTypeHost;
  attributes->device = gpu;
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  return Locked()->launch(__func__, stream,
                          [=] { return std::memcpy(to, from, bytes) != nullptr; });
}
cudaError_t cudaMemsetAsync(void* to, int value, std::size_t bytes, cudaStream_t stream) {
  return Locked()->launch(__func__, stream,
                          [=] { return std::memset(to, value, bytes) != nullptr; });
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  *lowest = 0;
  *highest = -5;
  return Locked()->fails(__func__) ? cudaErrorUnknown : cudaSuccess;
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int /*priority*/) {
  if (flags != cudaStreamNonBlocking) return cudaErrorNotSupported;
  const Locked machine;
  if (machine->fails(__func__)) return cudaErrorUnknown;
  *stream = &machine->streams.emplace_back(CUstream_st{machine->gpu()});
  ++machine->live_objects;
  return cudaSuccess;
}
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  Locked machine;
  machine.wait([&] { return machine->stream(stream).queue.empty(); });
  return cudaSuccess;
}
cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  cudaStreamSynchronize(stream);
  const Locked machine;
  machine->streams.remove_if([&](const CUstream_st& other) { return &other == stream; });
  --machine->live_objects;
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  const Locked machine;
  if (machine->fails(__func__)) return cudaErrorUnknown;
  *event = new CUevent_st{.gpu = machine->gpu(), .timed = (flags & cudaEventDisableTiming) == 0};
  ++machine->counts().events;
  ++machine->live_objects;
  return cudaSuccess;
}
cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  --Locked()->live_objects;
  return cudaSuccess;
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const Locked machine;
  if (machine->fails(__func__)) return cudaErrorUnknown;
  if (event->gpu != machine->gpu()) return cudaErrorInvalidResourceHandle;
  event->passed = std::make_shared<bool>(false);
  event->time = std::make_shared<std::chrono::steady_clock::time_point>();
  return machine->enqueue(stream, [passed = event->passed, time = event->time] {
    *time = std::chrono::steady_clock::now();
    return *passed = true;
  });
}
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  const Locked machine;
  if (!start->timed || !end->timed) return cudaErrorInvalidResourceHandle;
  if (!*start->passed || !*end->passed) return cudaErrorNotReady;
  *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
  return cudaSuccess;
}
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  const Locked machine;
  if (machine->fails(__func__)) return cudaErrorUnknown;
  machine->stream(stream).queue.emplace_back([passed = event->passed] { return *passed; });
  return cudaSuccess;
}
cudaError_t cudaEventQuery(cudaEvent_t event) {
  const Locked machine;
  if (machine->fails(__func__)) return cudaErrorUnknown;
  if (machine->frozen == 0 && machine->random() % 4 == 0) {
    machine->run_until([&] { return *event->passed; });
  }
  return *event->passed ? cudaSuccess : cudaErrorNotReady;
}
