// The order in which one group's operations run.
//
// They run one at a time, on whichever thread holds the turn. A caller that waits takes the turn
// itself where it can, so a synchronous operation involves no other thread. Workers run the rest.
//
// A future's callback runs at once on a rank where the operation has ended, and later, on a worker,
// where it has not. So a callback gets a reservation in the line as it is attached, and the
// operations that it issues go there. The line is then the same on every rank: that of a program
// whose callbacks all ran at once. PowerSGD depends on that order, or one bucket's second allreduce
// would race the next bucket's first.
//
// The operations behind a reservation are held up until its callback returns. But the callback may
// be waiting for one of them, and it then looks like a slow callback. So a rank never passes a
// reservation on its own: it runs what another rank has started, or what all ranks agree on
// (ballot.h).
//
// Any thread may call it. A failure that involves a peer becomes its fault, which every later
// operation throws.
#pragma once

#include <unistd.h>

#include <condition_variable>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <thread>
#include <vector>

#include "core/membership.h"
#include "core/thread.h"
#include "torch/backend/ballot.h"

namespace brigade::backend {

class Queue : public std::enable_shared_from_this<Queue> {
  struct Entry;
  using Line = std::list<Entry>;

 public:
  // Neither may throw. An operation returns the callbacks that its end sets off, if there are any.
  using Callbacks = std::function<void()>;
  using Body = std::function<Callbacks()>;

  struct Job {
    Body operation;
    Origin origin = 0;
    Position position = 0;
    std::thread::id runner{};
    bool ended = false;  // its callbacks too
  };

  // A reservation at the end of the line, or of the reservation that this thread is in, for a
  // callback of that job's future. A `joint` future waits for other jobs too.
  class Reservation {
   public:
    Reservation(std::shared_ptr<Queue> queue, std::shared_ptr<Job> job, bool joint);
    Reservation(const Reservation&) = delete;
    Reservation& operator=(const Reservation&) = delete;
    ~Reservation();

   private:
    friend class Queue;
    std::shared_ptr<Queue> queue_;
    Line::iterator entry_;
  };
  using Reservations = std::span<const std::unique_ptr<Reservation>>;

  // While the result lives, the jobs that this thread submits go into these reservations.
  [[nodiscard]] static Scoped<Reservations> enter(Reservations reservations);

  // The store of `statuses` is the same for all members, and is used only if a wait is long.
  Queue(Membership members, std::unique_ptr<trace::StatusStore> statuses);

  // If the caller `waits` next, the operation may have run by the time this returns.
  std::shared_ptr<Job> submit(Body operation, bool waits);
  // False if the timeout came first. Without one, the operations' own deadlines bound the wait.
  bool wait(const std::shared_ptr<Job>& job, std::optional<Clock::duration> timeout = {});
  // For an operation to call every 50 ms while it waits for its peers.
  void still_waiting();
  // The group is broken. Nothing is held up from now on, and operations must throw the fault.
  void abort(std::exception_ptr error);
  const Fault& fault() const { return fault_; }
  // Waits for every job, and ends the workers. They keep the queue alive until then.
  void close();

 private:
  using Lock = std::unique_lock<std::mutex>;

  // A job, or the end of a reservation for a callback of that job.
  struct Entry {
    enum class Kind : std::uint8_t { job, reservation, joint_reservation };
    std::shared_ptr<Job> job;
    Kind kind = Kind::job;
    bool passed = false;  // a reservation that a job has gone past

    Origin origin() const;
  };

  bool has_turn() const { return turn_ == std::this_thread::get_id(); }
  bool turn_is_free() const { return turn_ == std::thread::id(); }
  Line::iterator insertion_point();
  Line::iterator next();
  std::vector<Line::iterator> candidates();
  void run(Lock& lock, Line::iterator entry, bool as_worker);
  void wait_for_change(Lock& lock, Clock::duration limit);
  void call_worker();
  void offer_work() noexcept;
  void work();
  bool stays_unchanged(Lock& lock, Clock::duration time);
  Line::iterator agree_on_next(Lock& lock);

  const Membership members_;
  const pid_t process_ = getpid();
  Fault fault_;
  std::mutex mutex_;
  std::condition_variable for_workers_;
  std::condition_variable for_waiters_;

  Line line_;
  std::size_t jobs_ = 0;                  // in the line
  std::vector<std::thread::id> runners_;  // of the jobs that have begun and not ended
  std::thread::id turn_;
  bool closed_ = false;

  // Only the holder of the turn changes these.
  std::unique_ptr<Ballot> ballot_;
  Position started_ = 0;
  Origin running_ = 0;
  std::uint64_t polls_ = 0;  // how often the running operation has called still_waiting()

  std::vector<std::thread> workers_;
  std::size_t dependable_workers_ = 0;  // those that are not in callbacks
};

}  // namespace brigade::backend
