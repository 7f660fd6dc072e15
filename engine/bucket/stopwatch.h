#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "core/wait.h"
#include "device/device.h"

namespace brigade {

// Times the gradients of one round, from its start, for that round's thread. The time between
// pause_at() and resume() is the reducer's own and is left out, so the result does not depend on
// the buckets' sizes. Waiting for a device that has failed throws its error.
class Stopwatch {
 public:
  explicit Stopwatch(std::size_t tensors) : seconds_(tensors, -1) {}

  // A GPU makes a gradient long after the host has passed it on, so here the host waits for it.
  void pause_at(std::size_t tensor, Device& device, Stream stream) {
    device.record(stream)->synchronize();
    seconds_[tensor] = lap();
  }
  void resume() { since_ = Clock::now(); }

  // Each tensor's time. Gradients that did not arrive count as arriving now.
  std::vector<double> stop() {
    std::ranges::replace(seconds_, -1.0, lap());
    return std::move(seconds_);
  }

 private:
  double lap() { return total_ += std::chrono::duration<double>(Clock::now() - since_).count(); }

  std::vector<double> seconds_;
  Clock::time_point since_ = Clock::now();
  double total_ = 0;
};

}  // namespace brigade
