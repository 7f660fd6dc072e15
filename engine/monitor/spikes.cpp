#include "monitor/spikes.h"

#include <brigade/error.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/text.h"

namespace brigade::monitor {

std::vector<SpikeDetector::Spike> SpikeDetector::observe(std::span<const double> values) {
  if (values.size() != means_.size()) {
    throw UsageError(cat("there are ", values.size(), " values for ", means_.size(), " series."));
  }
  std::vector<Spike> spikes;
  for (std::size_t series = 0; series < values.size(); ++series) {
    double value = values[series];
    Mean& mean = means_[series];
    if (!std::isfinite(value) || value <= 0) continue;
    if (mean.count >= warm_up && value > factor_ * mean.value) {
      spikes.push_back({series, value, mean.value});
      // So one spike cannot hide the next, and yet a lasting rise becomes the new mean.
      value = factor_ * mean.value;
    }
    mean.value += (value - mean.value) / static_cast<double>(std::min(++mean.count, window));
  }
  return spikes;
}

void SpikeDetector::renumber(const std::vector<std::optional<std::size_t>>& earlier) {
  std::vector<Mean> means;
  means.reserve(earlier.size());
  for (const auto& series : earlier) means.push_back(series ? means_.at(*series) : Mean{});
  means_ = std::move(means);
}

}  // namespace brigade::monitor
