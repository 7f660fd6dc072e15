// Options::bucket_auto: measures a few rounds and the transport, and then picks the cuts.
//
// The Planner calls it, on its reducer's thread. If a trial bucket fails, the channel is aborted.
#pragma once

#include <span>
#include <vector>

#include "bucket/layout.h"

namespace brigade {

class Tuner {
 public:
  // Takes one round's times of arrival. Returns whether that is enough.
  bool observe(std::span<const double> seconds);
  // Collective, with nothing in flight. Every rank gets rank 0's choice.
  ReducerPlan choose(Channel& channel, std::span<const TensorEntry> tensors, const Plan& present,
                     LaunchSettings settings) const;

 private:
  std::vector<std::vector<double>> rounds_;
};

}  // namespace brigade
