// One rank's part in finding a deadlock (deadlock.h). It asks nothing of ranks that are at work,
// and writes no dump and no warning, so a job that merely waits for a slow rank sees nothing of it.
//
// A rank that has been at a standstill for some seconds posts the standstill, and offers to judge.
// The last rank to offer reads all the standstills, among them the one that completed the deadlock.
// If the judge finds a deadlock it posts the diagnosis, which every rank at a standstill looks for.
// So the store serves a number of requests that is linear in the ranks.
//
// Only the watchdog's thread uses a DeadlockSearch.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "core/caller.h"
#include "trace/diagnosis.h"
#include "trace/recorder.h"
#include "trace/status_store.h"

namespace brigade::trace {

class DeadlockSearch {
 public:
  // The part of a status store that the search may use: two cells, and one for each member.
  struct Board {
    StatusStore& statuses;
    int first_cell = 0;
    int members = 0;
    int self = 0;
    Clock::duration period{};  // the least time between two reads
  };

  DeadlockSearch(Board board, const Recorder& recorder) : board_(board), recorder_(recorder) {}

  // Reports a deadlock, and returns the message that the rank's waits are then ended with.
  using Report = std::function<std::string(const Verdict&)>;
  // To be called several times a second.
  void advance(const Report& report);

 private:
  // This rank's standstill, so far.
  struct Own {
    std::uint64_t progress = 0;  // Recorder::progress(), which must not change
    callers::Polls first_polls{};
    callers::Polls polls{};
    WaitingTime lasted{};
    std::string id{};               // empty until it is posted
    Clock::time_point last_read{};  // of the verdict's cell
    bool deadlocked = false;
  };
  struct Offer {
    std::string id;
    Clock::time_point time;
  };

  void observe();
  void post();
  void judge();
  void look_for_verdict(const Report& report);

  const Board board_;
  const Recorder& recorder_;
  std::optional<Own> own_;
  std::optional<Offer> offer_;  // it outlasts the standstill, as other ranks rely on it
};

}  // namespace brigade::trace
