// What the tests on simulated GPUs share.
#pragma once

#include <chrono>
#include <thread>

#include "bucket/round.h"
#include "simulation/simulation.h"
#include "support/rig.h"

namespace brigade::test {

inline BucketReducer make_gpu_reducer(Rank& rank, const std::vector<std::size_t>& counts,
                                      const Options& options = {}, DType type = DType::fp32) {
  std::vector<TensorEntry> entries;
  for (const auto& spec : rank.specs(counts, type)) entries.push_back({spec});
  return {std::make_shared<Channel>(rank.group), entries, options};
}

inline Readers own_stream(Rank& rank) {
  return [&rank](DeviceId) { return rank.stream(); };
}

// Whether the live objects come down to `count`. What the engine has given up waiting for is freed
// in the background.
inline bool all_freed(int count) {
  const auto deadline = Clock::now() + std::chrono::seconds(30);
  while (simulation::live_objects() != count && Clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return simulation::live_objects() == count;
}

}  // namespace brigade::test
