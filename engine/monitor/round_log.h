// The statistics of the rounds since the last optimizer step, by the monitor's rows.
//
// Autograd's threads add to the log, and the monitor's thread takes from it. take() throws the
// transport's error if a round has failed.
#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "bucket/statistics.h"

namespace brigade::monitor {

class RoundLog {
 public:
  struct Row {
    bool present = false;  // whether the passes saw its gradient
    bool late = false;     // whether `local` lacks a part that came late
    Statistics reduced;
    Statistics local;
  };

  explicit RoundLog(const std::vector<std::string>& names) { set_rows(names); }

  // The names of the rows that take() returns, also for the rounds that have been added already.
  void set_rows(const std::vector<std::string>& names);

  // Any thread may add a round.
  void add(RoundStatistics round);

  bool empty() {
    const std::lock_guard lock(mutex_);
    return backwards_.empty();
  }
  // Moves the rounds so far into a log of their own, with the same rows. Null if there are none.
  std::shared_ptr<RoundLog> detach();
  // The rows that take() would not find present. It does not wait.
  std::vector<std::size_t> absent();

  // Waits for the rounds so far, and forgets them. Returns the last backward's rows, or nothing.
  std::vector<Row> take();
  // After take(): the first row, in backward order, in which this rank's own gradient was not
  // finite.
  //
  // A NaN that one backward has averaged into the gradients is in every rank's own gradient at the
  // next backward. So the origin is sought in the first of the backwards that ended with a NaN.
  struct Origin {
    std::size_t row = 0;
    std::size_t arrival = 0;
  };
  std::optional<Origin> origin() const { return origin_; }
  // After take(): how many backwards it covered.
  std::size_t backwards() const { return taken_.size(); }
  // After take(): the norm of this rank's own gradient of a row, or of all rows. A spike that one
  // backward has averaged is in every rank's own gradient at the next backward. So this norm is
  // from the first backward that had the spike.
  double own_norm(std::optional<std::size_t> row);

 private:
  using Backward = std::vector<RoundStatistics>;

  template <class Visit>
  void for_each_row(const Backward& backward, const Visit& visit);
  bool finite(const Backward& backward);
  void find_origin(const Backward& backward);

  std::shared_ptr<const std::unordered_map<std::string, std::size_t>> rows_;  // by name
  // The tensors' names in the latest round that was read, and the row of each name. They change
  // only with the model.
  std::shared_ptr<const std::vector<std::string>> names_;
  std::vector<std::size_t> rows_of_names_;

  std::mutex mutex_;
  std::deque<Backward> backwards_;
  std::deque<Backward> taken_;
  std::optional<Origin> origin_;
};

}  // namespace brigade::monitor
