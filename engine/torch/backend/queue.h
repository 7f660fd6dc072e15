// The order in which one group's operations run.
//
// They run one at a time, on whichever thread holds the turn. A caller that waits takes the turn
// itself where it can, so a synchronous operation involves no other thread. Workers run the rest.
//
// The callbacks of an operation's future run before the turn passes on, and an operation that they
// issue runs at once, ahead of the queue. So the order is the same on every rank, whether a
// callback was attached before the end or after it. PowerSGD depends on that: without it, one
// bucket's second allreduce would race the next bucket's first.
//
// A callback may also wait for something later in the queue, which nothing can foresee. Once one is
// seen asleep with operations held behind it, the queue stops waiting for callbacks for good.
#pragma once

#include <condition_variable>
#include <ctime>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "core/membership.h"

namespace brigade::backend {

class Queue : public std::enable_shared_from_this<Queue> {
 public:
  // Neither may throw. An operation returns the callbacks that its end sets off, if there are any.
  using Callbacks = std::function<void()>;
  using Operation = std::function<Callbacks()>;

  struct Job {
    Operation operation;
    std::thread::id runner{};
    bool ended = false;  // its callbacks too
  };

  explicit Queue(Membership members) : members_(std::move(members)) {}

  // If the caller `waits` next, the operation may have run by the time this returns.
  std::shared_ptr<Job> submit(Operation operation, bool waits);
  // False if the deadline came first. Without one, the operations' own deadlines bound the wait.
  bool wait(const std::shared_ptr<Job>& job, std::optional<Clock::time_point> deadline = {});
  // Waits for every job, and ends the workers. They keep the queue alive until then.
  void close();

 private:
  using Lock = std::unique_lock<std::mutex>;

  bool has_turn() const { return turn_ == std::this_thread::get_id(); }
  bool turn_is_free() const { return turn_ == std::thread::id(); }
  void pass_turn();
  void run(Lock& lock, Job& job, bool as_worker);
  void run_next(Lock& lock, bool as_worker);
  void run_nested(Lock& lock, Job& job);
  void doze(Lock& lock, Clock::time_point until);
  void call_worker();
  void work();
  void watch_callbacks(Lock& lock);

  const Membership members_;
  std::mutex mutex_;
  std::condition_variable for_workers_;
  std::condition_variable for_waiters_;

  std::deque<std::shared_ptr<Job>> waiting_;
  std::vector<std::thread::id> runners_;  // of the jobs that have begun and not ended
  std::thread::id turn_;
  std::optional<clockid_t> callback_clock_;  // the holder's CPU time, while it is in callbacks
  bool waits_for_callbacks_ = true;
  bool closed_ = false;

  std::vector<std::thread> workers_;
  int dependable_workers_ = 0;  // those that are not in callbacks
};

}  // namespace brigade::backend
