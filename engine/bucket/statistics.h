// The statistics of one round. Any one thread may wait for them and read them. The wait throws the
// transport's error if a bucket has failed.
#pragma once

#include <limits>
#include <memory>
#include <string>
#include <vector>

#include "device/device.h"

namespace brigade {

// What the kernels measured while they reduced a round's gradients. It shares their tables, so
// making one waits for nothing, and it outlives the round and the reducer.
struct RoundStatistics {
  struct Entry {
    // Null if no rank had a gradient, or the kernels did not see the whole of it.
    std::shared_ptr<const Statistics> local;
    std::shared_ptr<const Statistics> reduced;
    // Of what this rank added after the tensor was ready. `local` lacks these parts.
    std::vector<std::shared_ptr<const Statistics>> late;
    // Its place among this rank's gradients.
    std::size_t arrival = std::numeric_limits<std::size_t>::max();

    Statistics whole_local() const {
      Statistics total = *local;
      for (const auto& part : late) total.merge(*part);
      return total;
    }
  };

  // The figures are valid after this.
  void wait() const {
    for (const EventPtr& event : events) event->synchronize();
  }

  std::shared_ptr<const std::vector<std::string>> names;
  std::vector<Entry> entries;  // one for each name
  std::vector<EventPtr> events;
  // It reduces what the round before had no slots for, and belongs to the same backward.
  bool follow_up = false;
};

}  // namespace brigade
