#include "bucket/cost.h"

#include <algorithm>
#include <limits>

namespace brigade {
namespace {

double end_of(double transport_free, const Load& bucket, const TransportCost& cost) {
  return std::max(transport_free, cost.overlaps ? bucket.ready : 0) + cost.latency +
         cost.seconds_per_byte * static_cast<double>(bucket.bytes);
}

// Runs of gradients of a hundredth of the model at most, which are never cut. That bounds the
// search, and the number of buckets.
std::vector<std::size_t> grain_ends(std::span<const Load> gradients) {
  std::size_t total = 0;
  for (const Load& gradient : gradients) total += gradient.bytes;
  std::vector<std::size_t> ends;
  std::size_t bytes = 0;
  for (std::size_t i = 0; i < gradients.size(); bytes += gradients[i++].bytes) {
    if (bytes == 0 || bytes + gradients[i].bytes <= total / 100) continue;
    ends.push_back(i);
    bytes = 0;
  }
  if (!gradients.empty()) ends.push_back(gradients.size());
  return ends;
}

}  // namespace

double predict_step(std::span<const Load> buckets, double backward, const TransportCost& cost) {
  double end = 0;
  for (const Load& bucket : buckets) end = end_of(end, bucket, cost);
  return cost.overlaps ? std::max(end, backward) : backward + end;
}

std::vector<Load> merge_loads(std::span<const Load> gradients, std::span<const std::size_t> ends) {
  std::vector<Load> buckets;
  std::size_t next = 0;
  for (const std::size_t end : ends) {
    Load& bucket = buckets.emplace_back();
    for (; next < end; ++next) {
      bucket = {std::max(bucket.ready, gradients[next].ready),
                bucket.bytes + gradients[next].bytes};
    }
  }
  return buckets;
}

// To finish the first j grains soonest, finish those before their last bucket soonest.
std::vector<std::size_t> best_cuts(std::span<const Load> gradients, const TransportCost& cost) {
  const auto ends = grain_ends(gradients);
  const auto grains = merge_loads(gradients, ends);
  // A gradient is held twice until its bucket is done. So no bucket grows past the point where its
  // latency is a hundredth of its cost, or past the default size if that is larger.
  const double most_bytes =
      std::max<double>(25 << 20, 100 * cost.latency / std::max(cost.seconds_per_byte, 1e-18));

  std::vector<double> soonest(grains.size() + 1, std::numeric_limits<double>::infinity());
  std::vector<std::size_t> start(grains.size() + 1);
  soonest[0] = 0;
  for (std::size_t j = 1; j <= grains.size(); ++j) {
    Load bucket{grains[j - 1].ready, 0};
    for (std::size_t i = j; i-- > 0 && static_cast<double>(bucket.bytes) < most_bytes;) {
      bucket.bytes += grains[i].bytes;
      if (const double end = end_of(soonest[i], bucket, cost); end <= soonest[j]) {
        soonest[j] = end;
        start[j] = i;
      }
    }
  }

  std::vector<std::size_t> cuts;
  for (std::size_t j = grains.size(); j > 0; j = start[j]) cuts.push_back(ends[j - 1]);
  std::ranges::reverse(cuts);
  return cuts;
}

}  // namespace brigade
