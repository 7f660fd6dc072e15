// Writes a reducer's statistics, and numbers of your own, to a folder that `brigade report` reads.
//
//   brigade::Monitor monitor(reducer, "runs/a");
//   for (step = 1, 2, ...) {
//     ... reducer.finish();
//     monitor.record(step);
//     monitor.log(step, "loss", loss);
//   }
//
// Call a monitor from the thread that uses its reducer. Rank 0 writes, and only the constructor
// communicates. A write that fails is one warning, and training goes on.
#pragma once

#include <brigade/reducer.h>

#include <cstdint>
#include <memory>
#include <string>

namespace brigade {

class BRIGADE_API Monitor {
 public:
  // Collective, between rounds. The reducer needs Options::statistics_eps, and must outlast every
  // record(). A run that resumes gives its checkpoint's `steps_taken`, and the folder's rows of
  // later steps move into a subfolder. With 0 steps taken, the whole earlier run moves. If rank 0
  // cannot write to the folder, or another job is writing there, all ranks throw a UsageError.
  Monitor(const Reducer& reducer, const std::string& folder, std::uint64_t steps_taken = 0);
  Monitor(Monitor&& other) noexcept;
  Monitor& operator=(Monitor&& other) noexcept;
  ~Monitor();

  // Writes the statistics of each result, and of all results together. Call it after the reducer's
  // finish(). The first step is 1. On a GPU it makes rank 0 wait for the round.
  void record(std::uint64_t step);
  // Writes a number of your own, such as the loss. Only rank 0's value is kept.
  void log(std::uint64_t step, const std::string& name, double value);

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace brigade
