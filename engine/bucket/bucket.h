// A bucket is a block of memory with a slot for each of its tensors. It lasts as long as its plan.
// A BucketOp is its allreduce in one round.
//
// Both are for their reducer's thread. They throw the transport's error if the allreduce fails.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "bucket/leases.h"
#include "bucket/plan.h"
#include "transport/transport.h"

namespace brigade {

// What all of a round's launches have in common.
struct LaunchSettings {
  int divisor = 1;
  Accumulate accumulate{};
  std::optional<double> eps{};        // with a value, statistics are taken
  const float* eps_factor = nullptr;  // see Readings
  // Takes the transport's place, if set.
  std::function<EventPtr(Reduction)> reduce{};
};

class Bucket {
 public:
  Bucket(std::size_t id, BucketPlan plan, Transport& transport,
         std::unique_ptr<BucketMemory> memory, Log log);

  std::size_t id() const { return id_; }
  const BucketPlan& plan() const { return plan_; }
  Transport& transport() const { return *transport_; }
  Device& device() const { return transport_->device(); }
  std::byte* address(std::size_t slot) const;
  // The streams that were given the last results. Whatever writes to a slot must follow them.
  std::span<const Stream> readers();

  // Keeps the slot's result at its address, whatever later rounds do: see leases.h.
  Lease lease(std::size_t slot);
  // For a bucket that will not be launched again: leaves its memory to the leases.
  void vacate();

 private:
  friend class BucketOp;

  ByteRange range_of(std::size_t slot) const;
  void move_if_leased(std::span<const Span> gradients);

  std::size_t id_;
  BucketPlan plan_;
  Transport* transport_;
  std::unique_ptr<BucketMemory> memory_;
  std::shared_ptr<Leases> leases_;  // on the present block; null until it has one
  std::vector<std::weak_ptr<void>> slot_leases_;
  Log log_;
  // What is still using the memory, also after the round that it belonged to.
  EventPtr post_;
  std::vector<Stream> readers_;
};

class BucketOp {
 public:
  // Launches it. There is a span for each slot, and the `producers` are the streams whose work so
  // far makes those gradients.
  BucketOp(Bucket& bucket, std::vector<Span> gradients, std::vector<Stream> producers,
           const LaunchSettings& settings);

  // Whether the gradients have been read, and the results are there. Never waits.
  bool poll();
  // Makes `reader` wait for the results. On the host that is the calling thread.
  void wait(Stream reader);
  // After wait(): reduces one slot once more, in place. `stream` has changed it.
  void reduce_again(std::size_t slot, const LaunchSettings& settings, Stream stream);

  const EventPtr& post() const { return bucket_->post_; }

  // Statistics of the gradients and of the results, one for each slot. Valid after post().
  Readings local;
  Readings reduced;

 private:
  Reduction reduction(std::size_t first_slot, std::vector<Span> spans,
                      const LaunchSettings& settings) const;
  void start(Reduction job, const std::function<EventPtr(Reduction)>& reduce);
  void mark_done();

  Bucket* bucket_;
  std::vector<Stream> producers_;
  Clock::time_point launched_at_;  // for the debug log alone
  bool done_ = false;
};

// Adds a stream to a list, unless it is there.
void remember(std::vector<Stream>& streams, Stream stream);

}  // namespace brigade
