// Everything that the monitor tells of Adam's moments, in one pass over them.
#pragma once

#include <array>

#include "kernels/moments.h"

namespace brigade {

using Histogram = std::array<std::uint64_t, kBins>;

struct MomentStatistics {
  enum Kind : std::uint8_t { exp_avg, exp_avg_sq, update, ratio, direction, kinds };

  std::array<Statistics, kinds> of{};
  Histogram updates{};
  Histogram ratios{};

  void merge(const MomentStatistics& other) {
    for (std::size_t kind = 0; kind < kinds; ++kind) of[kind].merge(other.of[kind]);
    for (std::size_t bin = 0; bin < kBins; ++bin) {
      updates[bin] += other.updates[bin];
      ratios[bin] += other.ratios[bin];
    }
  }
};

namespace cpu {

// Arithmetic is in fp64 if the moments are fp64, else in fp32.
MomentStatistics measure(const Moments& moments, double eps);

}  // namespace cpu
}  // namespace brigade
