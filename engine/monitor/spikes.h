// Finds norms that jump. Only the monitor's thread uses a detector.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace brigade::monitor {

// Compares each of several series of norms with its own running mean.
class SpikeDetector {
 public:
  struct Spike {
    std::size_t series = 0;
    double value = 0;
    double mean = 0;
  };

  // A series needs this many values before it can spike.
  static constexpr std::uint64_t warm_up = 5;
  // The mean is over all values up to this many, and then decays at the same rate.
  static constexpr std::uint64_t window = 20;

  SpikeDetector(std::size_t series, double factor) : means_(series), factor_(factor) {}

  // Takes the next value of each series, and returns those above `factor` times their mean. A value
  // that is zero or not finite is ignored.
  std::vector<Spike> observe(std::span<const double> values);

  // Series i goes on from what was series `earlier[i]`. Without such an entry it starts afresh.
  void renumber(const std::vector<std::optional<std::size_t>>& earlier);

 private:
  struct Mean {
    double value = 0;
    std::uint64_t count = 0;
  };

  std::vector<Mean> means_;
  double factor_;
};

}  // namespace brigade::monitor
