// One rank's part in finding a deadlock (deadlock.h). It asks nothing of ranks that are at work,
// and writes no dump and no warning, so a job that merely waits for a slow rank sees nothing of it.
//
// A rank that has been at a standstill for some seconds posts that, and offers to judge. The last
// to offer reads all the standstills, among them the one that closed the circle. If it finds a
// deadlock it posts the diagnosis, which every rank at a standstill looks for. So the store serves
// a number of requests that is linear in the ranks.
//
// It is for the watchdog's thread.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "core/caller.h"
#include "trace/diagnosis_group.h"
#include "trace/recorder.h"

namespace brigade::trace {

class DeadlockSearch {
 public:
  DeadlockSearch(DiagnosisGroup::Board board, const Recorder& recorder)
      : board_(board), recorder_(recorder) {}

  // Reports a deadlock, and returns the message that the rank's waits are then ended with.
  using Report = std::function<std::string(const Verdict&)>;
  // To be called several times a second.
  void advance(const Report& report);

 private:
  // This rank's standstill, so far.
  struct Own {
    std::uint64_t progress = 0;
    callers::Polls first_polls{};
    callers::Polls polls{};
    WaitingTime lasted{};
    std::string id{};  // empty until it is posted
    Clock::time_point looked{};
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

  const DiagnosisGroup::Board board_;
  const Recorder& recorder_;
  std::optional<Own> own_;
  std::optional<Offer> offer_;  // it outlasts the standstill, as other ranks rely on it
};

}  // namespace brigade::trace
