#pragma once

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include "core/wait.h"
#include "device/device.h"

namespace brigade {

// Times the gradients of a round, from its start. The time that the reducer itself takes is left
// out, so the result does not depend on the cuts. A round that is not timed reads no clock.
class Stopwatch {
 public:
  void time_next_round() { wanted_ = true; }

  void start(std::size_t tensors) {
    running_ = std::exchange(wanted_, false);
    if (!running_) return;
    seconds_.assign(tensors, -1);
    total_ = 0;
    resume();
  }
  // A GPU makes a gradient long after the host has passed it on, so here the host waits for it.
  void pause_at(std::size_t tensor, Device& device, Stream stream) {
    if (!running_) return;
    device.record(stream)->synchronize();
    seconds_[tensor] = lap();
  }
  void resume() {
    if (running_) since_ = Clock::now();
  }
  // Gradients that did not arrive count as arriving now.
  void stop() {
    if (std::exchange(running_, false)) std::ranges::replace(seconds_, -1.0, lap());
  }

  // Of the last timed round, for each tensor. Empty if there was none.
  std::span<const double> seconds() const { return seconds_; }

 private:
  double lap() { return total_ += std::chrono::duration<double>(Clock::now() - since_).count(); }

  bool wanted_ = false;
  bool running_ = false;
  Clock::time_point since_;
  double total_ = 0;
  std::vector<double> seconds_;
};

}  // namespace brigade
