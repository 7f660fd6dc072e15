// A rank's one watching thread. It warns of tasks that are stuck, answers the peers' status
// requests, and writes the dumps. The watchdog ends a wait only in a certain deadlock. Otherwise
// each wait has its own deadline (core/wait.h), and asks the watchdog for a diagnosis to put in its
// error.
//
// Any thread may call a Watchdog. An error on the watchdog's own thread is logged, and never ends
// the job.
#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "trace/diagnosis_group.h"
#include "trace/recorder.h"

namespace brigade::trace {

class Watchdog {
 public:
  // This process's watchdog for that global rank. It is made if need be, and runs for as long as
  // anyone holds it.
  static std::shared_ptr<Watchdog> of(int rank, const Environment& environment, const Log& log);
  // That rank's watchdog, or null if there is none.
  static std::shared_ptr<Watchdog> find(int rank);

  Watchdog(int rank, const Environment& environment, const Log& log);
  ~Watchdog();

  Recorder& recorder() { return recorder_; }

  // Returns a handle to the group. The rank leaves the group when the last copy of the handle is
  // dropped, which must be before the watchdog is destroyed.
  std::shared_ptr<DiagnosisGroup> join(const std::shared_ptr<DiagnosisGroup>& group);
  // The handle to the widest diagnosis group that holds all these ranks, or null.
  std::shared_ptr<DiagnosisGroup> group_around(std::vector<int> ranks);
  // Of the groups that hold all these ranks, the one that was joined last, or null. `ranks` ascend.
  std::shared_ptr<DiagnosisGroup> newest_group_around(const std::vector<int>& ranks);

  // The diagnosis, as lines that each follow a line break. It takes a few seconds at worst.
  std::string explain(DiagnosisGroup& group, std::optional<Loss> loss = {});
  // Tells the listeners, the dump and the peers that an op log has broken.
  void report_fault(const std::exception_ptr& error);
  // Leaves this rank's state where the peers will find it, even after the process has ended.
  void post_state();
  // Tells the peers which exception the program is ending with.
  void set_exit_error(const std::string& error);
  // Ends the thread, and posts the rank's last state. Only the first call counts.
  void stop(Fate fate);
  bool has_seen_fault() const { return faulted_.load(); }

 private:
  // The watchdog's thread uses `group` and never a handle, so leave() never runs under its locks.
  struct Joined {
    std::shared_ptr<DiagnosisGroup> group;
    std::weak_ptr<DiagnosisGroup> handle;
  };

  void leave(const std::shared_ptr<DiagnosisGroup>& group);
  void run();
  void answer();
  std::string report_deadlock(const Verdict& verdict);
  DiagnosisGroup::Finding ask_why(DiagnosisGroup& group, std::optional<Loss> loss = {});
  std::string where_dumps_are();
  bool sleep(Clock::duration time);
  std::vector<std::shared_ptr<DiagnosisGroup>> groups();
  RankState state(Fate fate = Fate::alive);

  const Log log_;
  Recorder recorder_;

  std::mutex mutex_;
  std::condition_variable stopping_;
  bool stopped_ = false;
  std::vector<Joined> joined_;  // oldest first
  std::string exit_error_;
  std::string request_;  // the latest status request that was answered
  std::vector<Sighting> sightings_;
  // Only its `circles` and `peers` are used. The last dump needs them after all groups are left.
  RankState job_;

  std::mutex posting_;  // so that an older state never replaces a newer one
  Clock::time_point dumped_;
  std::string dump_request_;  // the latest that was answered; for the watchdog's thread
  std::atomic<bool> faulted_{false};
  std::atomic<std::thread::id> thread_id_;
  std::thread thread_;
};

}  // namespace brigade::trace
