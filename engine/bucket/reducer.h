// What lasts from one round to the next, behind both the public C++ class and the PyTorch wrapper:
// the tensors, the channel to the peers, and the plan. To average gradients, make a Round of it
// (round.h).
//
// It is for one thread at a time. Once a round has broken the channel, every call that names a
// tensor throws that round's error.
#pragma once

#include <brigade/error.h>

#include <memory>
#include <vector>

#include "bucket/planner.h"

namespace brigade {

class BucketReducer {
 public:
  // Collective. Throws a MismatchError unless the ranks have the same tensors and options.
  BucketReducer(std::shared_ptr<Channel> channel, std::vector<TensorEntry> tensors,
                const Options& options);

  // Throws the UsageError that the constructor would, without communicating.
  static void check(std::span<const TensorEntry> tensors, const Options& options);

  // See Layout::reserve(). A failure breaks the channel, so that the peers learn of it.
  void reserve();

  std::span<const TensorEntry> tensors() const { return tensors_; }
  const std::shared_ptr<Channel>& channel() const { return channel_; }
  const Planner& planner() const { return planner_; }
  Planner& planner() { return planner_; }

  // The tensor's slot in the open round, or in the next. Both throw a UsageError if it has none,
  // and the second also if the gradient does not fit there.
  SlotRef slot(std::size_t tensor) const;
  SlotRef slot(std::size_t tensor, const Gradient& gradient) const;

  // The error for a rank that learns that these have abandoned a round.
  RoundAborted aborted_by(std::span<const int> ranks) const;

 private:
  friend class Round;

  const std::shared_ptr<Channel> channel_;
  const std::vector<TensorEntry> tensors_;
  const std::shared_ptr<const TensorIndex> index_;
  trace::RoundView view_;
  Planner planner_;
};

}  // namespace brigade
