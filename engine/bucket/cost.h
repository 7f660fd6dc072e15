// The cost model, and the search for the best cuts. A cut is a place in the sequence of gradients
// where one bucket ends and the next begins.
//
// Buckets take the transport one after another, each once its last gradient is ready. A transport
// that does not overlap delays backward instead, so there the costs simply add up.
//
// These are pure functions.
#pragma once

#include <brigade/plan.h>

#include <span>
#include <vector>

namespace brigade {

// A gradient, or a bucket of them.
struct Load {
  double ready = 0;  // in seconds, if backward were never held up
  std::size_t bytes = 0;
};

// When a step ends whose backward takes that long.
double predict_step(std::span<const Load> buckets, double backward, const TransportCost& cost);

// Where each bucket ends, as counts of the gradients, which are in the order of arrival. The step
// is within about 2% of the transport's total time of the shortest one that any cuts give.
std::vector<std::size_t> best_cuts(std::span<const Load> gradients, const TransportCost& cost);

// The buckets that those cuts make.
std::vector<Load> merge_loads(std::span<const Load> gradients, std::span<const std::size_t> ends);

}  // namespace brigade
