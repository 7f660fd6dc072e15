// One bucket's part in a round:
//
//   collecting ─add→ full ─launch→ launched ─post event→ done ─release→ released ─reset→ collecting
#pragma once

#include <brigade/reducer.h>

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
  std::optional<double> eps{};  // with a value, statistics are taken
  // Takes the transport's place, if set.
  std::function<EventPtr(Reduction)> reduce{};
};

class Bucket {
 public:
  enum class State : std::uint8_t { collecting, full, launched, done, released };

  Bucket(std::size_t id, BucketPlan plan, Transport& transport,
         std::unique_ptr<BucketMemory> memory, Log log);

  std::size_t id() const { return id_; }
  const BucketPlan& plan() const { return plan_; }
  Device& device() const { return transport_->device(); }
  State state() const { return state_; }
  bool has(std::size_t slot) const { return entries_[slot].added; }
  std::byte* address(std::size_t slot) const;
  // The streams that were given the last results.
  std::span<const Stream> consumers() const { return consumers_; }

  // A gradient without data is absent.
  void add(std::size_t slot, Gradient gradient);
  void launch(const LaunchSettings& settings);
  // Whether the post event has passed. Never waits.
  bool poll();
  // Hands the post event to whoever will read the results, and to the gradients' own streams.
  void wait(Stream consumer);
  // The lazy free. The bucket is done, or its transport has been aborted.
  void release();
  void reset();

  // Reduces one slot of a finished bucket once more, in place. `stream` has changed it.
  void reduce_again(std::size_t slot, const LaunchSettings& settings, Stream stream);

  Lease lease(std::size_t slot);
  // For a bucket that will not be launched again: leaves its memory to the leases.
  void vacate();

  // The last launch's statistics, one for each slot, valid after post().
  const Readings& local() const { return local_; }
  const Readings& reduced() const { return reduced_; }
  const EventPtr& post() const { return post_; }

 private:
  struct Entry {
    bool added = false;
    Gradient gradient;
    std::weak_ptr<void> lease;
  };

  Reduction reduction(std::size_t first_slot, const LaunchSettings& settings) const;
  ByteRange range_of(std::size_t slot) const;
  std::shared_ptr<Leases> fresh_leases() const;
  void retire_if_leased();
  void finished();

  std::size_t id_;
  BucketPlan plan_;
  Transport* transport_;
  std::unique_ptr<BucketMemory> memory_;
  std::shared_ptr<Leases> leases_;
  Log log_;

  State state_ = State::collecting;
  std::vector<Entry> entries_;
  std::size_t added_ = 0;
  // Whose work the next launch must follow: the gradients' streams, and the last results' readers.
  std::vector<Stream> streams_;
  std::vector<Stream> consumers_;
  EventPtr post_;
  Readings local_;
  Readings reduced_;
  Clock::time_point launched_at_;
};

}  // namespace brigade
