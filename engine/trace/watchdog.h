// A rank's one watching thread. It warns of tasks that are stuck, answers the peers' status
// requests, and writes the dumps. It ends a wait only in a certain deadlock. Otherwise each wait
// has its own deadline (core/wait.h), and asks here for the words.
//
// Any thread may call it. What goes wrong on its own thread is logged, and never ends the job.
#pragma once

#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "trace/deadlock_search.h"
#include "trace/diagnosis_group.h"
#include "trace/recorder.h"

namespace brigade::trace {

class Watchdog {
 public:
  // The one that this process has for that global rank, for as long as anyone holds it.
  static std::shared_ptr<Watchdog> of(int rank, const Environment& environment, const Log& log);
  // The same, or null if there is none yet.
  static std::shared_ptr<Watchdog> find(int rank);
  // The program is ending with this exception, which the peers will be told.
  static void note_exit_error(const std::string& words);

  Watchdog(int rank, const Environment& environment, const Log& log);
  ~Watchdog();

  Recorder& recorder() { return recorder_; }

  // The widest diagnosis group that holds all these ranks, or null.
  std::shared_ptr<DiagnosisGroup> group_around(std::vector<int> ranks);
  // The same, but the one that was entered last. `ranks` ascend.
  std::shared_ptr<DiagnosisGroup> newest_group_around(const std::vector<int>& ranks);
  // A rank is in a diagnosis group from the first join() until as many calls of leave().
  void join(const std::shared_ptr<DiagnosisGroup>& group);
  void leave(const std::shared_ptr<DiagnosisGroup>& group);

  // The diagnosis, as lines that each follow a line break. It takes a few seconds at worst.
  std::string explain(DiagnosisGroup& group, std::optional<Loss> loss = {});
  // Tells the listeners, the dump and the peers that an op log has broken.
  void report_fault(const std::exception_ptr& error);
  // Leaves this rank's state where the peers will find it, even after it has ended.
  void post_state();
  bool has_seen_fault() const { return faulted_.load(); }

 private:
  struct Registry;
  static Registry& registry();

  void run();
  void answer();
  void search_for_deadlocks();
  std::string report_deadlock(const Verdict& verdict);
  DiagnosisGroup::Finding ask_why(DiagnosisGroup& group, std::optional<Loss> loss = {});
  std::string where_dumps_are();
  bool sleep(Clock::duration time);
  void stop(Fate fate);
  std::vector<std::shared_ptr<DiagnosisGroup>> groups();
  RankState state(Fate fate = Fate::alive);

  const Log log_;
  Recorder recorder_;

  std::mutex mutex_;
  std::condition_variable stopping_;
  bool stopped_ = false;
  std::vector<std::shared_ptr<DiagnosisGroup>>
      memberships_;  // a diagnosis group once for each join()
  std::string exit_error_;
  std::string request_;  // the latest that was answered
  std::vector<Sighting> sightings_;
  RankState job_;  // its diagnosis groups and peers, which the last dump needs after all are left

  std::mutex posting_;  // so that an older state never replaces a newer one
  Clock::time_point dumped_;
  std::string dump_request_;                        // the latest; for the watchdog's thread
  std::map<std::string, DeadlockSearch> searches_;  // by the groups' tokens; for the same thread
  std::atomic<bool> faulted_{false};
  std::atomic<std::thread::id> thread_id_;
  std::thread thread_;
};

}  // namespace brigade::trace
