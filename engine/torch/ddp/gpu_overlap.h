// Holds a wrapper's GPU buckets back while launching them could deadlock: beside the backward's own
// collectives (bucket/overlap.h has the reasons), or ahead of another wrapper's buckets.
#pragma once

#include <functional>

#include "bucket/overlap.h"
#include "torch/ddp/participant.h"

namespace brigade::ddp {

class GpuOverlap final : public Participant {
 public:
  // Decides for a round that has just been entered. `waits_for_turn` says whether another reducer's
  // GPU buckets have yet to go first, and may be empty.
  void on_enter(const Replica& replica, std::function<bool()> waits_for_turn);
  // For RoundConfig::hold_gpu_buckets.
  bool holds_buckets();
  // Whether buckets leave during backward only for as long as backward makes no collective.
  bool minds_collectives() const { return decision_.launch == Launch::while_quiet; }
  void hold_until_close() { decision_.launch = Launch::at_the_close; }

  void on_connect(Replica& replica) override;
  void on_flush(const Close& close) override;
  // Throws a PeerError if a rank that failed has skipped a collective that a GPU is waiting in.
  void on_flags(const Close& close) override;

 private:
  using Launch = Overlap::Decision::Launch;

  Overlap overlap_;
  // Of the latest round.
  Overlap::Decision decision_;
  std::function<bool()> waits_for_turn_;
};

}  // namespace brigade::ddp
