#include "device/cuda/device.h"

#include <brigade/error.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>
#include <vector>

#include "core/text.h"
#include "core/thread.h"
#include "device/cuda/runtime.h"
#include "kernels/cuda/kernels.h"

namespace brigade::cuda {

namespace {

// cudaFree waits for all of a GPU's work, which may include another communicator's kernel that is
// stuck. An error that is on its way to the user must get past that.
struct Freeing : std::enable_shared_from_this<Freeing> {
  Freeing(int gpu, std::chrono::milliseconds timeout) : gpu(gpu), timeout(timeout) {}

  // Owns `data`, and in the end calls `free` with it.
  template <class T, class Free>
  std::shared_ptr<T> own(T* data, Free free) {
    return {data, [self = shared_from_this(), free](T* held) { self->run([=] { free(held); }); }};
  }

  void run(const std::function<void()>& free) {
    using namespace std::chrono_literals;
    const auto limit = stuck ? 0ms : fault.is_set() ? std::min(timeout, 1000ms) : timeout;
    const bool done = finish_within(limit, [self = shared_from_this(), free] {
      std::unique_lock(self->pinned).unlock();
      const Current current(self->gpu);
      free();
    });
    if (!done) stuck = true;
  }

  const int gpu;
  const std::chrono::milliseconds timeout;
  Fault fault;
  std::mutex pinned;
  std::atomic<bool> stuck{false};
};

}  // namespace

// Making or freeing an event is slow, and pinned memory stalls the GPU, so both are used again.
struct Gpu::State {
  State(int gpu, WaitPolicy wait_policy) : gpu(gpu), wait_policy(std::move(wait_policy)) {}
  ~State() {
    const Current current(gpu);
    for (const auto& [flags, events] : spare_events)
      std::ranges::for_each(events, cudaEventDestroy);
  }

  const int gpu;
  const WaitPolicy wait_policy;
  const std::shared_ptr<Freeing> freeing =
      std::make_shared<Freeing>(gpu, wait_policy.timeout.now());
  Fault& fault = freeing->fault;
  std::mutex mutex;
  std::map<unsigned, std::vector<cudaEvent_t>> spare_events;               // by flags
  std::map<std::size_t, std::vector<std::shared_ptr<void>>> spare_tables;  // by capacity
};

// An event of the pool. A stream's wait holds the record that it was given, so the event can go
// back to the pool, and be recorded again, while that wait is still queued.
class Gpu::Pooled {
 public:
  Pooled(const Pooled&) = delete;
  Pooled& operator=(const Pooled&) = delete;

  void record(Stream stream) const {
    check(cudaEventRecord(event_, native(stream)), state_->gpu, "record an event");
  }

 protected:
  Pooled(std::shared_ptr<State> state, unsigned flags) : state_(std::move(state)), flags_(flags) {
    const std::lock_guard lock(state_->mutex);
    if (auto& spare = state_->spare_events[flags]; spare.empty()) {
      check(cudaEventCreateWithFlags(&event_, flags), state_->gpu, "make an event");
    } else {
      event_ = spare.back();
      spare.pop_back();
    }
  }
  ~Pooled() {
    const std::lock_guard lock(state_->mutex);
    state_->spare_events[flags_].push_back(event_);
  }

  std::shared_ptr<State> state_;
  unsigned flags_;
  cudaEvent_t event_ = nullptr;
};

class Gpu::Mark final : public Event, public Pooled {
 public:
  explicit Mark(std::shared_ptr<State> state) : Pooled(std::move(state), cudaEventDisableTiming) {}

  bool done() override {
    if (passed_) return true;
    const Current current(state_->gpu);
    const cudaError_t status = cudaEventQuery(event_);
    state_->fault.check();  // after the query, because an abort is one way for an event to pass
    if (status == cudaErrorNotReady) return false;
    check(status, state_->gpu, "finish queued work");
    return passed_ = true;
  }

  void block(Stream consumer) override {
    if (passed_) return;
    const Current current(state_->gpu);
    check(cudaStreamWaitEvent(native(consumer), event_, 0), state_->gpu, "order two streams");
  }

  void synchronize(Timeout timeout = {}) override {
    wait_until([&] { return done(); },
               [&] { return cat("the work on cuda:", state_->gpu, " did not finish"); },
               state_->wait_policy.within(timeout), state_->fault);
  }

 private:
  std::atomic<bool> passed_{false};
};

class Gpu::TimedMark final : public Timer, public Pooled {
 public:
  explicit TimedMark(std::shared_ptr<State> state) : Pooled(std::move(state), cudaEventDefault) {}

  bool passed() override {
    const Current current(state_->gpu);
    return cudaEventQuery(event_) == cudaSuccess;
  }

  Clock::duration since(Timer& earlier) override {
    const Current current(state_->gpu);
    float milliseconds = 0;
    cudaEventElapsedTime(&milliseconds, static_cast<TimedMark&>(earlier).event_, event_);
    return std::chrono::round<Clock::duration>(
        std::chrono::duration<double, std::milli>(milliseconds));
  }
};

Gpu::Gpu(int index, const WaitPolicy& wait_policy, GpuAllocator allocator)
    : index_(index), allocator_(std::move(allocator)) {
  require_gpu(index);
  // A wire's own deadline should come first, because its error can name the operation.
  const WaitLimit later = wait_policy.timeout + wait_policy.timeout.now();
  state_ = std::make_shared<State>(index, WaitPolicy{later, wait_policy.interrupt});
  zeroing_stream_ = make_stream();
}

Fault& Gpu::fault() { return state_->fault; }

std::unique_lock<std::mutex> Gpu::pin() { return std::unique_lock(state_->freeing->pinned); }

DeviceId Gpu::locate(const void* data) const {
  const Current current(index_);
  cudaPointerAttributes attributes{};
  check(cudaPointerGetAttributes(&attributes, data), index_, "look up an address");
  if (attributes.type == cudaMemoryTypeManaged) return id();
  return attributes.type == cudaMemoryTypeDevice ? DeviceId::cuda(attributes.device) : DeviceId{};
}

std::shared_ptr<std::byte> Gpu::allocate(std::size_t bytes) {
  const Current current(index_);
  bytes = std::max<std::size_t>(bytes, 1);
  GpuBlock block{nullptr, zeroing_stream_.get()};
  if (allocator_) {
    block = allocator_(index_, bytes);
  } else {
    void* data = nullptr;
    check(cudaMalloc(&data, bytes), index_, cat("allocate ", describe_bytes(bytes)).c_str());
    block.memory = {data, cudaFree};
  }
  // Nobody knows which streams have read a bucket, so it is freed after them all.
  auto* data = static_cast<std::byte*>(block.memory.get());
  auto memory = state_->freeing->own(data, [held = new auto(std::move(block.memory))](std::byte*) {
    cudaDeviceSynchronize();
    delete held;
  });
  zero(block.stream, data, bytes);
  record(block.stream)->synchronize();
  return memory;
}

std::shared_ptr<void> Gpu::allocate_mapped(std::size_t bytes) const {
  const Current current(index_);
  void* data = nullptr;
  check(cudaHostAlloc(&data, bytes, cudaHostAllocMapped), index_, "pin host memory for use");
  std::memset(data, 0, bytes);
  return state_->freeing->own(data, cudaFreeHost);
}

// A reducer may drop a table before its kernel has run. Its later kernels all follow that one, so
// the right figures are written last. Anyone else must hold a table until its work is done.
std::shared_ptr<Statistics> Gpu::allocate_statistics(std::size_t count) {
  const std::size_t capacity = std::bit_ceil(std::max<std::size_t>(count, 64));
  const std::lock_guard lock(state_->mutex);
  auto& spare = state_->spare_tables[capacity];
  if (spare.empty()) spare.push_back(allocate_mapped(capacity * sizeof(Statistics)));
  std::shared_ptr<void> table = std::move(spare.back());
  spare.pop_back();
  return {static_cast<Statistics*>(table.get()), [state = state_, table, capacity](Statistics*) {
            const std::lock_guard returning(state->mutex);
            state->spare_tables[capacity].push_back(table);
          }};
}

// At the highest priority, its blocks take the first free place among backward's. It does not
// synchronise with the default stream, where backward usually runs.
std::shared_ptr<void> Gpu::make_stream() {
  const Current current(index_);
  int lowest = 0;
  int highest = 0;
  check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), index_, "make a stream");
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest), index_,
        "make a stream");
  return state_->freeing->own(stream, [](cudaStream_t dropped) {
    cudaStreamSynchronize(dropped);
    cudaStreamDestroy(dropped);
  });
}

bool Gpu::is_capturing(Stream stream) {
  const Current current(index_);
  cudaStreamCaptureStatus capture{};
  check(cudaStreamIsCapturing(native(stream), &capture), index_, "look at a stream");
  return capture != cudaStreamCaptureStatusNone;
}

EventPtr Gpu::record(Stream stream) {
  const Current current(index_);
  if (is_capturing(stream)) {
    throw UsageError(
        "a round, a collective or an optimizer's step cannot be captured in a CUDA graph, because "
        "the hosts take part in it. Capture the model alone, as torch.cuda.make_graphed_callables "
        "does.");
  }
  auto mark = std::make_shared<Mark>(state_);
  mark->record(stream);
  return mark;
}

std::shared_ptr<Timer> Gpu::time(Stream stream) {
  const Current current(index_);
  auto mark = std::make_shared<TimedMark>(state_);
  mark->record(stream);
  return mark;
}

void Gpu::pack(Stream stream, PackJob job) {
  const std::size_t leading = job.spans.empty() ? job.count : job.spans.front().offset;
  zero(stream, job.buffer, leading * size_of(job.buffer_type));
  std::vector<Segment> segments;
  segments.reserve(job.spans.size());
  for (const Span& span : job.spans) segments.push_back({span.source, span.offset, span.count});
  CastJob work{segments,    job.source_type, job.buffer,     job.buffer_type,
               job.divisor, job.count,       Measure::source};
  cast(stream, work, job.readings);
}

void Gpu::mean(Stream stream, MeanJob job) {
  const auto* buffer = static_cast<const std::byte*>(job.buffer);
  std::vector<Segment> segments;
  segments.reserve(job.spans.size());
  for (const Span& span : job.spans) {
    segments.push_back({buffer + span.offset * size_of(job.buffer_type), span.offset, span.count});
  }
  CastJob work{segments, job.buffer_type, job.result, job.result_type, job.divisor,
               0,        Measure::result};
  cast(stream, work, job.readings);
}

void Gpu::measure(Stream stream, MeasureJob job) {
  std::vector<Segment> segments;
  segments.reserve(job.spans.size());
  for (const Span& span : job.spans) segments.push_back({span.source, 0, span.count});
  CastJob work{segments, job.type, nullptr, job.type, 1, 0, Measure::source};
  cast(stream, work, job.readings);
}

void Gpu::derive(Stream stream, const DeriveJob& job) {
  const Current current(index_);
  check(cuda::derive(native(stream), job), index_, "launch a kernel");
}

void Gpu::cast(Stream stream, CastJob& job, const Readings& readings) {
  const Current current(index_);
  if (readings.table) {
    const std::lock_guard lock(mutex_);
    auto& partials = partials_[stream];
    if (!partials) partials = allocate(kMostBlocks * sizeof(Statistics));
    job.partials = reinterpret_cast<Statistics*>(partials.get());
    job.results = readings.table.get();
    job.eps = readings.eps;
    job.eps_factor = readings.eps_factor;
  } else {
    job.measure = Measure::nothing;
  }
  check(cuda::cast(native(stream), job), index_, "launch a kernel");
}

void Gpu::sum(Stream stream, SumJob job) {
  const Current current(index_);
  check(cuda::sum(native(stream), job.inputs, job.output, job.type, job.count, job.divisor), index_,
        "launch a kernel");
}

void Gpu::copy(Stream stream, void* destination, const void* source, std::size_t bytes) {
  if (bytes == 0) return;
  const Current current(index_);
  check(cudaMemcpyAsync(destination, source, bytes, cudaMemcpyDefault, native(stream)), index_,
        "copy memory");
}

void Gpu::zero(Stream stream, void* destination, std::size_t bytes) {
  if (bytes == 0) return;
  const Current current(index_);
  check(cudaMemsetAsync(destination, 0, bytes, native(stream)), index_, "zero memory");
}

}  // namespace brigade::cuda
