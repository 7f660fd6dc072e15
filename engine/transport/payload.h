// What one collective carries: plain arrays, or the gradients of a bucket.
//
// These are plain values. The memory that they point to must live until the collective's post event
// has passed.
#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <span>
#include <variant>
#include <vector>

#include "device/device.h"
#include "kernels/cpu/reduce.h"
#include "transport/codec.h"
#include "transport/header.h"
#include "transport/slicing.h"

namespace brigade {

// Each row below has `count` elements.
//
//   pattern          inputs                  outputs
//   allreduce        one row                 the same row
//   reduce_scatter   a row for each rank     one row: all ranks' rows for this one, combined
//   all_gather       one row                 each rank's row
//   broadcast        one row                 the same row, which is only read on the root
//   all_to_all       a row for each rank     a row from each rank. Only a GpuWire is asked for it.
//
// On a GPU, the rows of a list follow each other in memory, and only the first need be listed.
enum class Pattern : std::uint8_t { allreduce, reduce_scatter, all_gather, broadcast, all_to_all };

// By default it is empty, which makes a barrier.
struct Arrays {
  static Arrays allreduce(void* data, std::size_t count, const ReduceKernel& kernel);
  static Arrays bitwise_or(std::span<std::uint8_t> bytes);
  static Arrays broadcast(void* data, std::size_t bytes, int root);
  // In place: block r of `blocks` comes from rank r.
  static Arrays all_gather(void* blocks, std::size_t block_bytes, const Membership& members);

  Pattern pattern = Pattern::allreduce;
  std::size_t count = 0;
  // A single row is this rank's own row of the other list, or else overlaps none of them.
  std::vector<const void*> inputs{};
  std::vector<void*> outputs{};
  int root = 0;
  ReduceKernel kernel{};  // without one, the elements are bytes
  // Keeps the rows alive. MPI cannot cancel a message, so it is given rows with no owner in a copy.
  std::shared_ptr<const void> owner{};
  EventPtr pre{};  // on a GPU, the inputs are ready after this event
  // Set if the caller waits at once, with this timeout. A transport may then use its thread.
  std::optional<WaitLimit> awaited{};
};

struct ByteRange {
  std::size_t offset = 0;
  std::size_t size = 0;
};

class BucketMemory {
 public:
  virtual ~BucketMemory() = default;
  // Whoever holds a copy of this pointer keeps its addresses valid. The first call may allocate,
  // and throw; the reducer's thread makes that call.
  virtual const std::shared_ptr<std::byte>& block() const = 0;
  // Leaves the present block to its other holders, with the `kept` ranges intact, and goes on at
  // new addresses with undefined contents. Peers take no part. No reduction may be in flight.
  virtual void retire(std::span<const ByteRange> kept) = 0;
};

// memory[span] = (the sum over ranks of that span's source) / divisor, for a run of slots.
struct Reduction {
  BucketMemory* memory = nullptr;
  std::size_t bucket = 0;      // its index in the plan
  std::size_t first_slot = 0;  // the slot of spans[0]
  std::vector<Span> spans;     // never empty; a source may be its own slot
  DType type{};                // of sources and result
  const Codec* codec = &Codec::of(type);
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

using Payload = std::variant<Arrays, Reduction>;

}  // namespace brigade
