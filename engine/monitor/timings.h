// Where every rank's time goes. Each rank's lap rides on the flags of a later round, so this costs
// no message, and only durations are compared, so the hosts' clocks need not agree.
//
// All ranks call write() and read() in the same rounds. One thread at a time may use a Timings.
#pragma once

#include <deque>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "monitor/laps.h"
#include "monitor/stragglers.h"
#include "transport/channel.h"

namespace brigade::monitor {

// One rank's step, in seconds. The rank that spent least time communicating waited for nobody.
struct Split {
  double step = 0;  // the sum of the rest
  double before = 0;
  double backward = 0;
  double communication = 0;
  double waiting = 0;
};

class Timings {
 public:
  static constexpr std::size_t bytes_per_rank = 8;
  struct Recent {
    Split medians;
    int slowest = 0;  // a global rank
  };
  struct Finding {
    std::vector<int> ranks;  // global
    std::string text;
  };

  explicit Timings(std::shared_ptr<Channel> channel);

  Laps laps;

  // Writes this rank's lap into its place in `bytes`, before the ranks' bytes are ORed.
  void write(std::span<std::uint8_t> bytes);
  // Takes the ORed bytes. It is collective when it finds a straggler, which it also logs.
  void read(std::span<const std::uint8_t> bytes);

  // This rank's medians over the last steps. Nothing until a step has been timed.
  std::optional<Recent> recent() const;
  // Each rank's sums, over steps() steps.
  const std::vector<Split>& totals() const { return totals_; }
  std::uint64_t steps() const { return steps_; }
  const std::vector<Finding>& findings() const { return findings_; }

 private:
  void report(const Stragglers& stragglers);

  const std::shared_ptr<Channel> channel_;
  std::deque<std::vector<Lap>> latest_;
  std::vector<Split> totals_;
  std::uint64_t steps_ = 0;
  StragglerDetector detector_;
  std::vector<Finding> findings_;
};

}  // namespace brigade::monitor
