#include "bucket/tuner.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "bucket/cost.h"
#include "bucket/saved_plan.h"

namespace brigade {
namespace {

constexpr std::size_t timed_rounds = 3;

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

// The seconds that one bucket of this kind takes, with memory of its own so that no gradient is
// touched. The first pass over the `buckets` only brings their pages in.
double probe(Channel& channel, BucketPlan kind, std::size_t count, std::size_t buckets,
             const LaunchSettings& settings) {
  kind.slots = {{0, 0, count}};
  kind.count = count;
  Device& device = channel.transport(kind.device).device();
  const std::size_t bytes = kind.shape().bytes();
  const auto sources = device.allocate(bytes * buckets);
  device.zero(nullptr, sources.get(), bytes * buckets);
  Layout layout(channel, Plan(buckets, kind), 1);

  std::vector<double> seconds;
  channel.guarded([&] {  // so that a failure aborts it before the memory goes
    for (std::size_t turn = 0; turn < 2 * buckets; ++turn) {
      Bucket& bucket = layout.buckets()[turn % buckets];
      const auto start = Clock::now();
      const Span gradient{sources.get() + turn % buckets * bytes, 0, count};
      BucketOp(bucket, {gradient}, {nullptr}, settings).post()->synchronize();
      if (turn < buckets) continue;
      seconds.push_back(std::chrono::duration<double>(Clock::now() - start).count());
    }
  });
  return median(seconds);
}

// A line through a small and a large bucket, of the kind that most of the model travels in.
TransportCost measure_cost(Channel& channel, const Plan& plan, const LaunchSettings& settings) {
  std::map<std::tuple<DeviceId, DType, const Codec*>, std::size_t> counts;
  const BucketPlan* kind = &plan.front();
  std::size_t most = 0;
  for (const BucketPlan& bucket : plan) {
    const std::size_t count = counts[{bucket.device, bucket.type, bucket.codec}] += bucket.count;
    if (count > most) std::tie(kind, most) = std::pair(&bucket, count);
  }
  constexpr std::size_t small = 1024;
  const std::size_t large = std::clamp<std::size_t>(most / 3 / small, 64, 4096) * small;
  const double quick = probe(channel, *kind, small, 9, settings);
  const double slow = probe(channel, *kind, large, 3, settings);

  const auto bytes = [&](std::size_t count) {
    return static_cast<double>(kind->codec->bytes(count));
  };
  const double per_byte = std::max(slow - quick, 0.0) / bytes(large - small);
  return {std::max(quick - per_byte * bytes(small), 0.0), per_byte,
          channel.transport(kind->device).overlaps()};
}

}  // namespace

bool Tuner::observe(std::span<const double> seconds) {
  rounds_.emplace_back(seconds.begin(), seconds.end());
  return rounds_.size() == timed_rounds;
}

ReducerPlan Tuner::choose(Channel& channel, std::span<const TensorEntry> tensors,
                          const Plan& present, LaunchSettings settings) const {
  if (present.empty()) return describe_plan(tensors, present);
  settings.reduce = nullptr;
  const TransportCost cost = measure_cost(channel, present, settings);

  std::vector<std::pair<double, std::size_t>> arrivals;
  for (const BucketPlan& bucket : present) {
    for (const Slot& slot : bucket.slots) {
      std::vector<double> times(rounds_.size());
      std::ranges::transform(rounds_, times.begin(), [&](auto& all) { return all[slot.tensor]; });
      arrivals.emplace_back(median(times), slot.tensor);
    }
  }
  std::ranges::stable_sort(arrivals, {}, [](const auto& arrival) { return arrival.first; });
  std::vector<Load> loads;
  loads.reserve(arrivals.size());
  for (const auto& [ready, tensor] : arrivals) {
    loads.push_back({ready, tensors[tensor].codec->bytes(tensors[tensor].count)});
  }

  const auto ends = best_cuts(loads, cost);
  Plan parts(ends.size());
  for (std::size_t i = 0, part = 0; i < arrivals.size(); ++i) {
    if (i == ends[part]) ++part;
    parts[part].slots.push_back({arrivals[i].second});
  }
  ReducerPlan mine = describe_plan(tensors, parts);
  const double backward = loads.back().ready;
  mine.estimate = {cost, backward, predict_step(merge_loads(loads, ends), backward, cost)};
  return decode_plan(channel.broadcast(encode_plan(mine), 0), "rank 0's plan");
}

}  // namespace brigade
