// Finds the ranks that keep the others waiting. Every rank has the same laps, and so the same
// answer at the same step. One thread at a time may use a detector.
//
// Steps are taken in blocks of ten, and the longest step of a block is left out: that is a
// checkpoint or a validation. Blocks make up windows of a second or more. In a window a rank is
// late if its own work takes a tenth of a step longer than that of the reference, the rank at the
// lower quartile. A streak is a run of windows over which the rank is late on the whole, so it
// survives a few windows in which a loader did not stall. A rank is named once its streak has three
// late windows, and a lead far larger than its jitter explains.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "monitor/laps.h"

namespace brigade::monitor {

struct Stragglers {
  std::vector<int> ranks;
  // These three are seconds in a step. The last two are the ranks' mean lead over the reference.
  double step = 0;
  double before = 0;
  double backward = 0;
  double share = 0;  // of all the waiting, the part that was for these ranks

  // `who` names the ranks.
  std::string describe(const std::string& who) const;
};

class StragglerDetector {
 public:
  explicit StragglerDetector(std::size_t ranks) : ranks_(ranks) {}

  // Takes each rank's lap of one step. Returns the ranks that have just turned out to be
  // stragglers, in up to two entries: those that are late before backward, and those late in it.
  std::vector<Stragglers> add(std::span<const Lap> laps);

 private:
  // Sums over one rank's steps. In a streak the first three are the rank's lead over the reference.
  struct Sums {
    double before = 0;
    double backward = 0;
    double squares = 0;  // of its own time; in a streak, the variance of the lead
    double whole = 0;    // the step, if no rank had come later than this one
    double caused = 0;   // the peers' waiting, in the steps in which this rank came last

    double own() const { return before + backward; }
    void add(const Sums& more, double sign = 1);
  };
  struct Streak {
    Sums lead;
    // The lead over the others' mean. Jitter alone gives every rank a lead over the reference.
    double excess = 0;
    double most_excess = 0;  // in one window, which alone proves nothing
    double steps = 0;
    double waiting = 0;  // for any rank
    int late_windows = 0;
    int pause = 0;  // windows since the last late window
  };
  struct Rank {
    Sums worst;  // in this block's longest step
    Sums window;
    Streak streak;
    bool named = false;
  };

  void end_window(double steps);
  std::vector<Stragglers> name_new();

  std::vector<Rank> ranks_;
  float longest_ = 0;  // of this block's steps
  int steps_ = 0;      // of this window
};

}  // namespace brigade::monitor
