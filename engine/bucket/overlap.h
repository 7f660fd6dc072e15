// Decides whether a GPU's buckets may leave during backward.
//
// Two NCCL communicators deadlock if ranks interleave them differently. When a bucket fills depends
// on what each rank's backward did, so its launch is safe only where backward makes no collectives
// of its own. The first round finds out, with its launches held until the close.
//
// One order of calls on all ranks is not enough, as a GPU may start two streams' kernels either way
// round. NCCL_LAUNCH_ORDER_IMPLICIT=1 prevents that. Without it, buckets are also held beside any
// collective that may not have finished.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <string_view>
#include <utility>

#include "transport/channel.h"

namespace brigade {

// What else the process has on its GPUs.
struct GpuActivity {
  std::optional<std::uint64_t> collectives{};  // started so far, if they can all be counted
  bool reducers = false;                       // whether another may take part in this backward
  bool ordered = true;                         // NCCL starts kernels in the order of their calls
  bool vouched =
      false;  // the user says that all ranks' backwards make the same calls in the same order
};

// For its reducer's thread. An exception from the probe passes through.
class Overlap {
 public:
  // It gives nothing if the reducer has no GPU.
  using ActivityProbe = std::function<std::optional<GpuActivity>()>;

  Overlap() = default;  // never holds
  Overlap(ActivityProbe probe, Log log) : probe_(std::move(probe)), log_(std::move(log)) {}

  // One round's.
  struct Decision {
    bool hold = false;  // its GPU buckets wait for the close
    std::optional<GpuActivity> at_start{};
  };
  // As a backward first meets the reducer.
  Decision decide();
  // At its close: whether this rank's backward made collectives of its own.
  bool saw_collectives(const Decision& decision);
  // After a round that no rank abandoned: whether any rank's did. A collective may involve only
  // some of the ranks, and all must hold or none.
  void learn(bool collectives);
  // Collective, after a round that some rank abandoned: whether all the backwards made equally many
  // collectives. If not, some GPU is waiting in one that a peer has skipped.
  bool in_step(const Decision& decision, Channel& channel) const;
  // Logs why buckets are held, once for each reason.
  void tell(std::string_view reason, std::string_view cure);

 private:
  enum class Backward : std::uint8_t { unknown, quiet, communicates };

  ActivityProbe probe_;
  Log log_;
  Backward backward_ = Backward::unknown;  // the same on every rank
  std::optional<std::uint64_t> collectives_at_close_;
  std::set<std::string_view> told_;
};

}  // namespace brigade
