// Warns of a script that acts on a rank's own gradients inside backward, before they are averaged.
// An optimizer that steps in a hook does that, and the replicas then drift apart, as on stock DDP.
#pragma once

#include <span>
#include <vector>

#include "torch/ddp/grad.h"

namespace brigade::ddp {

// It warns once, and is idle from then on. It is used under its reducer's lock, and an error of
// torch's in a checksum abandons the round.
class EditCheck {
 public:
  EditCheck() = default;
  explicit EditCheck(Log log) : log_(std::move(log)) {}

  struct Weight {
    std::int64_t version = 0;
    at::Tensor checksum;
    at::Tensor later_checksum{};
  };
  using Weights = std::vector<Weight>;

  // In a round whose backward turns out to run code of the script's.
  Weights remember(std::span<const Parameter> parameters);
  // At the end of every backward that did not fail. `before` is that, or else empty.
  void check(std::span<const Grad> grads, Weights& before);
  // The rest of that, once the ranks know that no backward has failed. It waits for the GPU, which
  // until then may be stuck in a collective that a failed rank has skipped.
  void check_values(std::span<const Grad> grads, const Weights& weights);

 private:
  void warn(const char* edit, const Parameter& parameter);

  Log log_;
  bool warned_ = false;
  std::uint64_t rounds_ = 0;
  std::uint64_t next_checksums_ = 1;
};

}  // namespace brigade::ddp
