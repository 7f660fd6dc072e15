#include "torch/backend/queue.h"

#include <brigade/error.h>
#include <pthread.h>

#include <algorithm>
#include <utility>

namespace brigade::backend {
namespace {

using namespace std::chrono_literals;

constexpr auto interrupt_period = 50ms;
// A callback counts as asleep if it has used no CPU time at this many looks in a row.
constexpr auto look_period = 100ms;
constexpr int looks = 5;

std::chrono::nanoseconds time_on(clockid_t clock) {
  timespec time{};
  clock_gettime(clock, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

// What the function holds is freed while unlocked too, since freeing a tensor may take the GIL.
template <class Function>
auto call_unlocked(std::unique_lock<std::mutex>& lock, Function& function) {
  struct Relock {
    std::unique_lock<std::mutex>& lock;
    ~Relock() { lock.lock(); }
  };
  lock.unlock();
  const Relock relock{lock};
  return std::exchange(function, nullptr)();
}

}  // namespace

std::shared_ptr<Queue::Job> Queue::submit(Operation operation, bool waits) {
  auto job = std::make_shared<Job>(Job{std::move(operation)});
  Lock lock(mutex_);
  if (closed_) throw UsageError(cat("group \"", members_.name, "\" was destroyed."));
  if (has_turn()) {
    run_nested(lock, *job);
  } else if (waits && waiting_.empty() && turn_is_free()) {
    run(lock, *job, false);
  } else {
    waiting_.push_back(job);
    call_worker();
  }
  return job;
}

bool Queue::wait(const std::shared_ptr<Job>& job, std::optional<Clock::time_point> deadline) {
  Lock lock(mutex_);
  // The runner gets here only from the job's own callbacks.
  while (!job->ended && job->runner != std::this_thread::get_id()) {
    if (has_turn() && callback_clock_) pass_turn();
    if (deadline && Clock::now() >= *deadline) return false;
    if (!deadline && turn_is_free() && !waiting_.empty() && waiting_.front() == job) {
      run_next(lock, false);
    } else {
      doze(lock, deadline.value_or(Clock::time_point::max()));
    }
  }
  return true;
}

void Queue::close() {
  const auto self = std::this_thread::get_id();
  Lock lock(mutex_);
  if (has_turn()) pass_turn();
  const auto is_other = [&](std::thread::id runner) { return runner != self; };
  while (!waiting_.empty() || std::any_of(runners_.begin(), runners_.end(), is_other)) {
    doze(lock, Clock::time_point::max());
  }
  closed_ = true;
  auto workers = std::exchange(workers_, {});
  lock.unlock();
  for_workers_.notify_all();
  for (auto& worker : workers) worker.get_id() == self ? worker.detach() : worker.join();
}

void Queue::pass_turn() {
  turn_ = {};
  callback_clock_.reset();
  if (!waiting_.empty()) call_worker();
}

void Queue::run(Lock& lock, Job& job, bool as_worker) {
  turn_ = job.runner = std::this_thread::get_id();
  runners_.push_back(job.runner);
  if (Callbacks callbacks = call_unlocked(lock, job.operation)) {
    dependable_workers_ -= as_worker ? 1 : 0;
    if (waits_for_callbacks_) {
      pthread_getcpuclockid(pthread_self(), &callback_clock_.emplace());
      if (!waiting_.empty()) call_worker();  // to watch
    } else {
      pass_turn();
    }
    call_unlocked(lock, callbacks);
    dependable_workers_ += as_worker ? 1 : 0;
  }
  if (has_turn()) pass_turn();
  runners_.erase(std::find(runners_.begin(), runners_.end(), job.runner));
  job.ended = true;
  for_waiters_.notify_all();
}

void Queue::run_next(Lock& lock, bool as_worker) {
  const auto job = std::move(waiting_.front());
  waiting_.pop_front();
  run(lock, *job, as_worker);
}

// It ends before anyone can ask for its future, so it sets off no callbacks.
void Queue::run_nested(Lock& lock, Job& job) {
  const auto clock = std::exchange(callback_clock_, std::nullopt);
  call_unlocked(lock, job.operation);
  callback_clock_ = clock;
  job.ended = true;
}

void Queue::doze(Lock& lock, Clock::time_point until) {
  const auto status =
      for_waiters_.wait_until(lock, std::min(until, Clock::now() + interrupt_period));
  if (status == std::cv_status::no_timeout || !members_.patience.interrupt) return;
  auto interrupt = members_.patience.interrupt;
  call_unlocked(lock, interrupt);
}

void Queue::call_worker() {
  if (dependable_workers_ > 0) return for_workers_.notify_one();
  workers_.emplace_back([queue = shared_from_this()] { queue->work(); });
  ++dependable_workers_;
}

void Queue::work() {
  pthread_setname_np(pthread_self(), "brigade-backend");
  Lock lock(mutex_);
  while (!closed_) {
    if (!waiting_.empty() && turn_is_free()) {
      run_next(lock, true);
    } else if (waiting_.empty()) {
      for_workers_.wait(lock);
    } else {
      watch_callbacks(lock);
    }
  }
}

// Returns when the turn is free, or nothing waits for it.
void Queue::watch_callbacks(Lock& lock) {
  const auto moved_on = [&] { return waiting_.empty() || turn_is_free(); };
  std::optional<std::chrono::nanoseconds> before;
  for (int asleep = 0; asleep < looks;) {
    if (for_workers_.wait_for(lock, look_period, moved_on)) return;
    const auto now = callback_clock_ ? std::optional(time_on(*callback_clock_)) : std::nullopt;
    asleep = now && now == before ? asleep + 1 : 0;
    before = now;
  }
  members_.log.info("a callback of a future of group \"", members_.name, "\" is waiting. From now ",
                    "on, that group's operations start without waiting for callbacks.");
  waits_for_callbacks_ = false;
  pass_turn();
}

}  // namespace brigade::backend
