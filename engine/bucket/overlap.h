// Decides whether a GPU's buckets may leave during backward.
//
// Two NCCL communicators deadlock if ranks interleave them differently. When a bucket fills depends
// on what each rank's backward did, so its launch is safe only where nothing else communicates. The
// first round finds out, with its launches held until the close.
//
// Each decision rests on what all ranks know, so they hold or overlap together.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <utility>

#include "core/log.h"

namespace brigade {

// What else the process has on its GPUs.
struct GpuActivity {
  std::optional<std::uint64_t> collectives{};  // started so far, if they can all be counted
  bool reducers = false;                       // whether another may take part in this backward
};

// For its reducer's thread. An exception from the probe passes through.
class Overlap {
 public:
  // It gives nothing if the user vouches that all ranks do the same things in the same order.
  using ActivityProbe = std::function<std::optional<GpuActivity>()>;

  Overlap() = default;  // never holds
  Overlap(ActivityProbe probe, Log log) : probe_(std::move(probe)), log_(std::move(log)) {}

  // One round's.
  struct Decision {
    bool hold = false;  // its GPU buckets wait for the close
    std::optional<GpuActivity> at_open{};
  };
  // Before a round's first gradient.
  Decision decide();
  // At its close: whether this rank's backward made collectives of its own.
  bool saw_collectives(const Decision& decision) const;
  // After a round that no rank abandoned: whether any rank's did. A collective may involve only
  // some of the ranks, and all must hold or none.
  void learn(bool collectives);

 private:
  enum class Backward : std::uint8_t { unknown, quiet, communicates };

  ActivityProbe probe_;
  Log log_;
  Backward backward_ = Backward::unknown;  // the same on every rank

  bool told_of_reducers_ = false;
};

}  // namespace brigade
