// A rank's one watching thread. It warns of tasks that are stuck, answers the peers' inquiries, and
// writes the dumps. It never ends a wait: each has its own deadline (core/wait.h), and asks here
// for the words.
#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "trace/circle.h"
#include "trace/recorder.h"

namespace brigade::trace {

class Watchdog {
 public:
  // The one that this process has for that global rank, for as long as anyone holds it.
  static std::shared_ptr<Watchdog> of(int rank, const Environment& environment, const Log& log);
  // The same, or null if there is none yet.
  static std::shared_ptr<Watchdog> find(int rank);
  // The program is ending with this exception, which the peers will be told.
  static void note_last_words(const std::string& words);

  Watchdog(int rank, const Environment& environment, const Log& log);
  ~Watchdog();

  Recorder& recorder() { return recorder_; }

  // The widest circle that holds all these ranks, or null.
  std::shared_ptr<Circle> circle_around(std::vector<int> ranks);
  // The same, but the one that was entered last. `ranks` ascend.
  std::shared_ptr<Circle> newest_circle_around(const std::vector<int>& ranks);
  // A rank is in a circle from the first join() until as many calls of leave().
  void join(const std::shared_ptr<Circle>& circle);
  void leave(const std::shared_ptr<Circle>& circle);

  // The diagnosis, as lines that each follow a line break. It takes a few seconds at worst.
  std::string explain(Circle& circle);
  // Tells the peers and the dump that a lane has broken.
  void report_fault();
  // Leaves this rank's state where the peers will find it, even after it has ended.
  void post_state();
  bool has_seen_fault() const { return faulted_.load(); }

 private:
  struct Registry;
  static Registry& registry();

  void run();
  void answer();
  Circle::Finding inquire(Circle& circle);
  std::string where_dumps_are();
  bool sleep(Clock::duration time);
  void stop(Fate fate);
  std::vector<std::shared_ptr<Circle>> circles();
  RankState state(Fate fate = Fate::alive);

  const Log log_;
  Recorder recorder_;

  std::mutex mutex_;
  std::condition_variable stopping_;
  bool stopped_ = false;
  std::vector<std::shared_ptr<Circle>> seats_;  // a circle once for each join()
  std::string last_words_;
  std::string inquiry_;  // the latest that was answered
  std::vector<Sighting> sightings_;
  RankState job_;  // its circles and peers, which the last dump needs after all are left

  std::mutex posting_;  // so that an older state never replaces a newer one
  Clock::time_point dumped_;
  std::atomic<bool> faulted_{false};
  std::atomic<std::thread::id> thread_id_;
  std::thread thread_;
};

}  // namespace brigade::trace
