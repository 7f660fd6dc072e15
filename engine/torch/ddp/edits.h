// Warns of a script that acts on a rank's own gradients inside backward, before they are averaged.
// An optimizer that steps in a hook does that, and the replicas then drift apart, as on stock DDP.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "torch/ddp/model.h"

namespace brigade::ddp {

// It warns once, and is idle from then on.
class EditCheck {
 public:
  EditCheck() = default;
  explicit EditCheck(Log log) : log_(std::move(log)) {}

  // In a round whose backward turns out to run code of the script's.
  void begin(std::span<const Tracked> parameters);
  // At the end of every backward that did not fail.
  void end(std::span<const Tracked> parameters);
  void cancel() { before_.clear(); }

 private:
  struct Weight {
    std::int64_t version = 0;
    at::Tensor checksum;
  };

  Log log_;
  bool warned_ = false;
  std::uint64_t rounds_ = 0;
  std::uint64_t next_checksums_ = 1;
  std::vector<Weight> before_;
};

}  // namespace brigade::ddp
