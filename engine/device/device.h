// Memory, streams, events and kernels: all that buckets and transports know of a device.
//
// Any thread may call a device. Work on one stream runs in order.
#pragma once

#include <brigade/communicator.h>
#include <brigade/types.h>

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "kernels/moments.h"

namespace brigade {

// A point in a stream's work. Every method throws the error of work that failed before that point.
class Event {
 public:
  virtual ~Event() = default;
  // Whether the work has finished. Never waits.
  virtual bool done() = 0;
  // Makes the work that `consumer` is given from now on wait for this event.
  // On a GPU the calling thread goes on.
  virtual void block(Stream consumer) = 0;
  // Makes the calling thread wait. Throws a TimeoutError after `timeout`, which by default is the
  // group's timeout.
  virtual void synchronize(Timeout timeout = {}) = 0;
};
using EventPtr = std::shared_ptr<Event>;

// A point in a stream's work that a GPU takes the time of. Unlike an Event, a Timer does not
// throw the device's fault.
class Timer {
 public:
  virtual ~Timer() = default;
  virtual bool passed() = 0;
  // Both timers must have passed.
  virtual std::chrono::nanoseconds since(Timer& earlier) = 0;
};

// One tensor's part in a bucket, in elements. Spans are sorted by offset and do not overlap.
struct Span {
  const void* source = nullptr;  // null: an absent gradient, which counts as zeros
  std::size_t offset = 0;
  std::size_t count = 0;
};

// Where a kernel puts one Statistics for each span. They are valid once the kernel has run.
struct Readings {
  std::shared_ptr<Statistics> table;  // from Device::allocate_statistics; null: none are taken
  double eps = 0;
  // For a GPU: a number in its memory, read as the kernel runs, by which `eps` is multiplied. It is
  // a loss scale, which the host would have to wait for.
  const float* eps_factor = nullptr;

  std::shared_ptr<Statistics> at(std::size_t span) const { return {table, table.get() + span}; }
};

// Gathers tensors into one buffer: buffer[offset + i] = source[i] / divisor, and zeros between the
// spans. A source may already be its own place in the buffer, if the types are equal.
struct PackJob {
  std::vector<Span> spans;
  DType source_type{};
  void* buffer = nullptr;
  DType buffer_type{};
  std::size_t count = 0;  // of the buffer, padding included
  double divisor = 1;
  Readings readings{};  // of the sources
};

// Finishes a sum: result[offset + i] = buffer[offset + i] / divisor, for each span. The two may be
// the same array, if the types are equal.
struct MeanJob {
  std::vector<Span> spans;  // their sources are not used
  const void* buffer = nullptr;
  DType buffer_type{};
  void* result = nullptr;
  DType result_type{};
  double divisor = 1;
  Readings readings{};  // of the results
};

// output = (inputs[0] + inputs[1] + ...) / divisor, added in that order in fp32 or wider and
// rounded once. The output may be one of the inputs, which are evenly spaced, as any two are.
struct SumJob {
  std::vector<const void*> inputs;
  void* output = nullptr;
  DType type{};
  std::size_t count = 0;
  double divisor = 1;
};

// Takes the statistics of each span, and writes no tensor.
struct MeasureJob {
  std::vector<Span> spans;  // their offsets are not used, and every one has a source
  DType type{};
  Readings readings{};
};

// A framework's source of GPU memory, so that brigade's memory shows in the framework's accounts
// and can come from its cache. A GpuAllocator throws an Error if no memory is left. Without an
// allocator, memory comes from cudaMalloc.
struct GpuBlock {
  std::shared_ptr<void> memory;
  Stream stream = nullptr;  // the memory is free once this stream's present work is done
};
using GpuAllocator = std::function<GpuBlock(int gpu, std::size_t bytes)>;

// Calls that take a stream queue their work on it. The memory that a call names must outlive that
// work.
class Device {
 public:
  virtual ~Device() = default;

  virtual DeviceId id() const = 0;
  // The alignment of a bucket's slots, in bytes.
  virtual std::size_t alignment() const = 0;
  // Where this address is, as far as this device can tell.
  virtual DeviceId locate(const void* /*data*/) const { return id(); }

  // Zeroed and aligned, and ready for use on any stream.
  virtual std::shared_ptr<std::byte> allocate(std::size_t bytes) = 0;
  // An array that kernels write and the host reads.
  virtual std::shared_ptr<Statistics> allocate_statistics(std::size_t count) = 0;

  // A stream for communication. The pointer is the Stream; dropping it waits for its work.
  virtual std::shared_ptr<void> make_stream() = 0;
  virtual EventPtr record(Stream stream) = 0;
  // Whether the stream's work goes into a CUDA graph. record() refuses such a stream.
  virtual bool is_capturing(Stream /*stream*/) { return false; }
  // Null on the host, whose clock will do.
  virtual std::shared_ptr<Timer> time(Stream /*stream*/) { return nullptr; }

  // Only a GPU has these two. The host's transports fuse that work with their sums.
  virtual void pack(Stream /*stream*/, PackJob /*job*/) { throw Error("the host does not pack."); }
  virtual void mean(Stream /*stream*/, MeanJob /*job*/) { throw Error("the host takes no mean."); }
  virtual void sum(Stream stream, SumJob job) = 0;
  virtual void measure(Stream stream, MeasureJob job) = 0;
  virtual void derive(Stream stream, const DeriveJob& job) = 0;
  virtual void copy(Stream stream, void* destination, const void* source, std::size_t bytes) = 0;
  virtual void zero(Stream stream, void* destination, std::size_t bytes) = 0;
};

inline std::string name_of(DeviceId device) {
  return device.kind == DeviceId::Kind::host ? "cpu" : "cuda:" + std::to_string(device.index);
}

}  // namespace brigade
