#include <algorithm>
#include <cstring>
#include <thread>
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
  static Machine instance;
  return instance;
}

bool idle(const Machine& machine, int gpu) {
  const auto rests = [&](const CUstream_st& s) { return s.gpu != gpu || s.queue.empty(); };
  return std::ranges::all_of(machine.streams, rests) &&
         std::ranges::all_of(machine.default_streams, [&](auto& s) { return rests(s.second); });
}

cudaError_t allocate(void** data, std::size_t bytes, int gpu) {
  const Locked machine;
  ++this_thread().counts.allocations;
  if (gpu >= 0 && bytes > machine->trouble.memory) return cudaErrorMemoryAllocation;
  *data = std::memset(operator new (bytes, std::align_val_t{256}), 0x7b, bytes);
  machine->allocations[static_cast<char*>(*data)] = {bytes, gpu};
  ++machine->live_objects;
  return cudaSuccess;
}

cudaError_t free(void* data) {
  cudaDeviceSynchronize();
  const Locked machine;
  if (machine->allocations.erase(static_cast<char*>(data)) == 0) return cudaErrorInvalidValue;
  operator delete (data, std::align_val_t{256});
  --machine->live_objects;
  return cudaSuccess;
}

}  // namespace

CUstream_st& Machine::stream(cudaStream_t handle) {
  const int gpu = this_thread().gpu;
  return handle != nullptr ? *handle
                           : default_streams.try_emplace(gpu, CUstream_st{gpu}).first->second;
}

cudaError_t Machine::enqueue(cudaStream_t handle, Work work) {
  if (stream(handle).gpu != this_thread().gpu) return cudaErrorInvalidResourceHandle;
  stream(handle).queue.push_back(std::move(work));
  return cudaSuccess;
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
  ++this_thread().counts.waits;
  while (!machine_.run_until(goal)) {
    lock_.unlock();
    std::this_thread::sleep_for(std::chrono::microseconds(50));
    lock_.lock();
  }
}

Thread& this_thread() {
  thread_local Thread thread;
  return thread;
}

Troubled::Troubled(const Trouble& trouble) { Locked()->trouble = trouble; }
Troubled::~Troubled() { Locked()->trouble = {}; }
Frozen::Frozen() { ++Locked()->frozen; }
Frozen::~Frozen() { --Locked()->frozen; }
void span_processes(const std::string& folder) { Locked()->folder = folder; }
Counts counts() { return this_thread().counts; }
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
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = 11080;
  return cudaSuccess;
}
cudaError_t cudaGetDeviceCount(int* count) {
  const Locked machine;
  *count = machine->trouble.gpus;
  return machine->trouble.driver;
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int gpu) {
  *properties = {};
  std::strcpy(properties->name, "a fake GPU");
  std::memset(&properties->uuid, 0xa0 + gpu, sizeof properties->uuid);
  return cudaSuccess;
}
cudaError_t cudaGetDevice(int* gpu) {
  *gpu = this_thread().gpu;
  return cudaSuccess;
}
cudaError_t cudaSetDevice(int gpu) {
  this_thread().gpu = gpu;
  return cudaSuccess;
}
cudaError_t cudaDeviceSynchronize() {
  Locked machine;
  machine.wait([&] { return brigade::fake::idle(*machine.operator->(), this_thread().gpu); });
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** data, std::size_t bytes) {
  return brigade::fake::allocate(data, bytes, this_thread().gpu);
}
cudaError_t cudaHostAlloc(void** data, std::size_t bytes, unsigned /*flags*/) {
  return brigade::fake::allocate(data, bytes, -1);
}
cudaError_t cudaFree(void* data) { return brigade::fake::free(data); }
cudaError_t cudaFreeHost(void* data) { return brigade::fake::free(data); }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* data) {
  const Locked machine;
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
  return Locked()->enqueue(stream, [=] { return std::memcpy(to, from, bytes) != nullptr; });
}
cudaError_t cudaMemsetAsync(void* to, int value, std::size_t bytes, cudaStream_t stream) {
  return Locked()->enqueue(stream, [=] { return std::memset(to, value, bytes) != nullptr; });
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  *lowest = 0;
  *highest = -5;
  return cudaSuccess;
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int /*priority*/) {
  if (flags != cudaStreamNonBlocking) return cudaErrorNotSupported;
  const Locked machine;
  *stream = &machine->streams.emplace_back(CUstream_st{this_thread().gpu});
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
  *event = new CUevent_st{.gpu = this_thread().gpu, .timed = (flags & cudaEventDisableTiming) == 0};
  ++this_thread().counts.events;
  ++Locked()->live_objects;
  return cudaSuccess;
}
cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  --Locked()->live_objects;
  return cudaSuccess;
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  if (event->gpu != this_thread().gpu) return cudaErrorInvalidResourceHandle;
  const Locked machine;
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
  machine->stream(stream).queue.emplace_back([passed = event->passed] { return *passed; });
  return cudaSuccess;
}
cudaError_t cudaEventQuery(cudaEvent_t event) {
  const Locked machine;
  if (machine->frozen == 0 && machine->random() % 4 == 0) {
    machine->run_until([&] { return *event->passed; });
  }
  return *event->passed ? cudaSuccess : cudaErrorNotReady;
}
