// Vector clocks. Each stream numbers its work, and a clock says how much of each stream's work is
// sure to be over. Work that is not within a stream's clock may run at the same time as its own.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace brigade::simulation {

// One piece of work.
struct Tick {
  std::size_t lane = 0;  // its stream's place in the clocks
  std::uint64_t number = 0;
};

class VectorClock {
 public:
  bool covers(Tick tick) const { return tick.number <= of(tick.lane); }
  std::uint64_t of(std::size_t lane) const { return lane < numbers_.size() ? numbers_[lane] : 0; }

  Tick advance(std::size_t lane) {
    if (lane >= numbers_.size()) numbers_.resize(lane + 1);
    return {lane, ++numbers_[lane]};
  }

  void join(const VectorClock& other) {
    if (other.numbers_.size() > numbers_.size()) numbers_.resize(other.numbers_.size());
    for (std::size_t lane = 0; lane < other.numbers_.size(); ++lane) {
      numbers_[lane] = std::max(numbers_[lane], other.numbers_[lane]);
    }
  }

 private:
  std::vector<std::uint64_t> numbers_;
};

}  // namespace brigade::simulation
