// Decides whether a GPU's buckets may leave during backward.
//
// Two NCCL communicators deadlock if ranks interleave them differently. When a bucket fills depends
// on what each rank's backward did, so its launch is safe only where nothing else communicates. The
// first round finds out, with its launches held until the close.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <utility>

#include "bucket/reducer.h"

namespace brigade {

// What else the process has on its GPUs.
struct GpuActivity {
  std::optional<std::uint64_t> collectives{};  // started so far, if they can all be counted
  bool reducers = false;                       // whether another may take part in this backward
};

class Overlap {
 public:
  // It gives nothing if the user vouches that all ranks do the same things in the same order.
  using ActivityProbe = std::function<std::optional<GpuActivity>()>;

  Overlap() = default;  // never holds
  Overlap(ActivityProbe probe, Log log) : probe_(std::move(probe)), log_(std::move(log)) {}

  // Before a round's first gradient, and before its flush.
  void open(BucketReducer& reducer);
  void flush(BucketReducer& reducer);
  // After a round that no rank abandoned.
  void learn(const BucketReducer& reducer);

  bool holds() const { return holds_; }

 private:
  enum class Backward : std::uint8_t { unknown, quiet, communicates };

  ActivityProbe probe_;
  Log log_;
  Backward backward_ = Backward::unknown;  // the same on every rank
  std::optional<GpuActivity> at_open_;
  bool holds_ = false;
  bool told_of_reducers_ = false;
};

}  // namespace brigade
