// How buckets cross between ranks. The bucket says what must happen, and the transport may fuse it.
#pragma once

#include <algorithm>
#include <exception>
#include <memory>
#include <span>
#include <vector>

#include "device/device.h"
#include "transport/exact.h"
#include "transport/op_tracker.h"
#include "transport/slicing.h"

namespace brigade {

struct ByteRange {
  std::size_t offset = 0;
  std::size_t size = 0;
};

struct BucketShape {
  std::size_t count = 0;  // of elements, padding included
  std::size_t slots = 0;
  DType type{};
  DType wire{};

  std::size_t bytes() const { return count * size_of(type); }
};

class BucketMemory {
 public:
  virtual ~BucketMemory() = default;
  // Whoever holds a copy of this pointer keeps its addresses valid. The first call may allocate,
  // and throw; the reducer's thread makes it.
  virtual const std::shared_ptr<std::byte>& block() const = 0;
  // Leaves the present block to its other holders, with the `kept` ranges intact, and goes on at
  // new addresses with undefined contents. Peers take no part. No reduction may be in flight.
  virtual void retire(std::span<const ByteRange> kept) = 0;
};

// Buckets in memory that only this rank uses. The device must outlive them.
std::vector<std::unique_ptr<BucketMemory>> private_buckets(Device& device,
                                                           std::span<const BucketShape> shapes);

// memory[span] = (the sum over ranks of that span's source) / divisor, for a run of slots.
struct Reduction {
  BucketMemory* memory = nullptr;
  std::size_t bucket = 0;      // its index in the plan
  std::size_t first_slot = 0;  // the slot of spans[0]
  std::vector<Span> spans;     // never empty; a source may be its own slot
  DType type{};                // of sources and result
  DType wire{};
  Accumulate accumulate{};
  int divisor = 1;
  Readings local{};
  Readings reduced{};
  std::vector<EventPtr> pre{};  // the sources are ready after these: one for each producing stream

  // The elements from the first span's start to the last one's end.
  std::size_t begin() const { return spans.front().offset; }
  std::size_t count() const { return spans.back().offset + spans.back().count - begin(); }
  Header header() const;
  // Whether to write a run of so many results past the cache. A small bucket may well be there when
  // the optimizer comes to read it, and a short run does not repay the fence at its end.
  bool is_worth_streaming(std::size_t run) const {
    return count() * size_of(type) >= (512 << 10) && run * size_of(type) >= 2048;
  }

  // Calls visit(index, begin, count) for each part of a span that lies in `slice`. Both count from
  // the reduction's start.
  template <class Visit>
  void for_each_span(Slice slice, const Visit& visit) const {
    const std::size_t low = begin() + slice.begin;
    const std::size_t high = begin() + slice.end;
    auto span = std::partition_point(
        spans.begin(), spans.end(), [&](const Span& one) { return one.offset + one.count <= low; });
    for (; span != spans.end() && span->offset < high; ++span) {
      const std::size_t first = std::max(low, span->offset);
      const std::size_t end = std::min(high, span->offset + span->count);
      if (first < end)
        visit(static_cast<std::size_t>(span - spans.begin()), first - begin(), end - first);
    }
  }
};

// One ordered conversation, for one device. Every rank makes the same calls in the same order, and
// keeps a call's memory alive until the event that it returns, the post event, has passed.
//
// Calls come from one thread at a time, but for abort(). An operation that fails makes its post
// event throw, and so do those of all later ones.
class Transport {
 public:
  virtual ~Transport() = default;
  virtual std::string name() const = 0;
  virtual Device& device() = 0;
  // Every operation passes through it.
  virtual OpTracker& ops() = 0;
  // False if a reduction is done in the caller's own time.
  virtual bool overlaps() const { return true; }

  // Zeroed memory for a whole plan. It may wait for the peers. Nothing may be in flight.
  virtual std::vector<std::unique_ptr<BucketMemory>> allocate(
      std::span<const BucketShape> shapes) = 0;
  virtual EventPtr reduce(Reduction reduction) = 0;
  // Lends the caller's time to earlier calls, if it is the caller who works on them. Never waits.
  virtual void progress() {}
  virtual EventPtr broadcast(void* data, std::size_t bytes, int root, EventPtr pre) = 0;
  // In place: block r of `blocks` comes from rank r. Errors and the trace call it by its `purpose`.
  virtual EventPtr all_gather(void* blocks, std::size_t block_bytes, EventPtr pre,
                              OpKind purpose) = 0;
  // In place.
  virtual EventPtr allreduce(void* data, std::size_t count, Exact exact, EventPtr pre) = 0;
  // Moves nothing, but has the ranks compare this header. Only the host's transport is asked.
  virtual EventPtr barrier(const Header& header) = 0;
  // The bitwise OR of every rank's flags, in place. Only the host's transport is asked.
  virtual EventPtr allreduce_or(std::span<std::uint8_t> flags) = 0;

  // Fails every pending and later call with this error. Once it returns, the host no longer uses
  // the memory of those calls.
  virtual void abort(std::exception_ptr error) = 0;
  // After abort(): has a GPU's `stream` wait for the kernels that may still use that memory.
  virtual void hold_back(Stream /*stream*/) {}
};

}  // namespace brigade
