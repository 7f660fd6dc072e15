#include "torch/backend/queue.h"

#include <brigade/error.h>
#include <pthread.h>

#include <algorithm>
#include <bit>
#include <set>
#include <utility>

#include "core/caller.h"
#include "core/thread.h"

namespace brigade::backend {
namespace {

using namespace std::chrono_literals;

constexpr auto interrupt_period = 50ms;
// Most callbacks return sooner than the ranks could agree to pass them.
constexpr auto first_hold = 250ms;
constexpr auto later_hold = 10ms;
// A waiting operation names itself to the peers after this many polls, and whenever they double.
constexpr std::uint64_t polls_before_telling = 8;
// Callbacks that are merely slow get two threads. More are for those that wait for each other.
constexpr auto time_before_more_threads = 20ms;

thread_local Queue::Reservations current_reservations;

// What the function holds is freed while unlocked too, since freeing a tensor may take the GIL.
template <class Function>
auto call_unlocked(std::unique_lock<std::mutex>& lock, Function&& function) {
  struct Relock {
    std::unique_lock<std::mutex>& lock;
    ~Relock() { lock.lock(); }
  };
  lock.unlock();
  const Relock relock{lock};
  const auto own = std::decay_t<Function>(std::forward<Function>(function));
  return own();
}

}  // namespace

// A callback issues nothing before its job has a position, and that is the same on every rank.
Origin Queue::Entry::origin() const {
  if (kind == Kind::job) return job->origin;
  return 2 * job->position + (kind == Kind::reservation ? 1 : 2);
}

Queue::Reservation::Reservation(std::shared_ptr<Queue> queue, std::shared_ptr<Job> job, bool joint)
    : queue_(std::move(queue)) {
  const auto kind = joint ? Entry::Kind::joint_reservation : Entry::Kind::reservation;
  const std::lock_guard lock(queue_->mutex_);
  entry_ = queue_->line_.insert(queue_->insertion_point(), {std::move(job), kind});
}

// In a forked child the lock may be held by a thread that is not there.
Queue::Reservation::~Reservation() {
  if (getpid() != queue_->process_) return;
  const std::lock_guard lock(queue_->mutex_);
  queue_->line_.erase(entry_);
  queue_->offer_work();
}

Scoped<Queue::Reservations> Queue::enter(Reservations reservations) {
  return {current_reservations, reservations};
}

Queue::Queue(Membership members, std::unique_ptr<trace::StatusStore> statuses)
    : members_(std::move(members)),
      ballot_(std::make_unique<Ballot>(std::move(statuses), members_.rank, members_.size())) {}

std::shared_ptr<Queue::Job> Queue::submit(Body operation, bool waits) {
  auto job = std::make_shared<Job>(Job{std::move(operation)});
  Lock lock(mutex_);
  if (closed_) throw UsageError(cat("group \"", members_.name, "\" was destroyed."));
  const auto before = insertion_point();
  const bool at_once = waits && turn_is_free() && before == line_.begin();
  if (!at_once) call_worker();
  if (before != line_.end()) job->origin = before->origin();
  const auto entry = line_.insert(before, {job});
  ++jobs_;
  if (at_once) run(lock, entry, false);
  return job;
}

bool Queue::wait(const std::shared_ptr<Job>& job, std::optional<Clock::duration> timeout) {
  WaitingTime waited;
  std::optional<Blocked> blocked;
  Lock lock(mutex_);
  // The runner gets here only from the job's own callbacks.
  while (!job->ended && job->runner != std::this_thread::get_id()) {
    const auto left = timeout ? *timeout - waited.elapsed() : Clock::duration::max();
    if (left <= 0s) return false;
    const auto first = timeout || !turn_is_free() ? line_.end() : next();
    if (first != line_.end() && first->job == job) {
      blocked.reset();
      run(lock, first, false);
    } else {
      if (!blocked) blocked.emplace(!timeout);
      wait_for_change(lock, left);
    }
  }
  return true;
}

void Queue::still_waiting() {
  if (const Lock lock(mutex_); !has_turn()) return;
  if (++polls_ >= polls_before_telling && std::has_single_bit(polls_)) {
    ballot_->tell(started_, running_);
  }
}

void Queue::abort(std::exception_ptr error) {
  fault_.set(std::move(error));
  const Lock lock(mutex_);
  offer_work();
}

void Queue::close() {
  const auto self = std::this_thread::get_id();
  Lock lock(mutex_);
  const auto is_other = [&](std::thread::id runner) { return runner != self; };
  while (jobs_ > 0 || std::ranges::any_of(runners_, is_other))
    wait_for_change(lock, interrupt_period);
  closed_ = true;
  auto workers = std::exchange(workers_, {});
  const auto ballot = std::move(ballot_);  // a work that is kept must not keep the store
  lock.unlock();
  for_workers_.notify_all();
  for (auto& worker : workers) worker.get_id() == self ? worker.detach() : worker.join();
}

Queue::Line::iterator Queue::insertion_point() {
  for (const auto& reservation : current_reservations) {
    if (reservation->queue_.get() == this) return reservation->entry_;
  }
  return line_.end();
}

// The job that nothing holds up, if there is one.
Queue::Line::iterator Queue::next() {
  if (fault_.is_set()) return std::ranges::find(line_, Entry::Kind::job, &Entry::kind);
  return !line_.empty() && line_.front().kind == Entry::Kind::job ? line_.begin() : line_.end();
}

// The jobs that are certain to be the next of their origin.
std::vector<Queue::Line::iterator> Queue::candidates() {
  std::vector<Line::iterator> found;
  std::set<Origin> seen;
  for (auto entry = line_.begin(); entry != line_.end(); ++entry) {
    const bool first = seen.insert(entry->origin()).second;
    if (first && entry->kind == Entry::Kind::job) found.push_back(entry);
  }
  return found;
}

void Queue::run(Lock& lock, Line::iterator entry, bool as_worker) {
  for (auto ahead = line_.begin(); ahead != entry; ++ahead) ahead->passed = true;
  const auto job = std::move(entry->job);
  line_.erase(entry);
  --jobs_;
  turn_ = job->runner = std::this_thread::get_id();
  runners_.push_back(job->runner);
  job->position = ++started_;
  running_ = job->origin;
  polls_ = 0;

  const auto nowhere = enter({});  // a callback may be running this while it waits
  if (ballot_->is_in_use(started_) && !fault_.is_set()) {
    call_unlocked(lock, [&] { ballot_->tell(started_, running_); });
  }
  Callbacks callbacks = call_unlocked(lock, std::exchange(job->operation, nullptr));
  turn_ = {};
  const bool away = as_worker && callbacks;
  dependable_workers_ -= away ? 1 : 0;
  offer_work();
  if (callbacks) call_unlocked(lock, std::exchange(callbacks, nullptr));
  dependable_workers_ += away ? 1 : 0;
  runners_.erase(std::ranges::find(runners_, job->runner));
  job->ended = true;
  for_waiters_.notify_all();
}

void Queue::wait_for_change(Lock& lock, Clock::duration limit) {
  const auto status =
      for_waiters_.wait_for(lock, std::min<Clock::duration>(limit, interrupt_period));
  if (status == std::cv_status::no_timeout) return;
  Blocked::still_waiting();
  if (members_.wait_policy.interrupt) call_unlocked(lock, members_.wait_policy.interrupt);
}

void Queue::call_worker() {
  if (dependable_workers_ > 0) return for_workers_.notify_one();
  workers_.push_back(
      start_thread("asynchronous collectives", [queue = shared_from_this()] { queue->work(); }));
  ++dependable_workers_;
}

// If no thread can start, the work is left to those that come back from their callbacks.
void Queue::offer_work() noexcept {
  if (jobs_ == 0 || !turn_is_free()) return;
  try {
    call_worker();
  } catch (const Error& error) {
    members_.log.warning(error.what());
  }
}

void Queue::work() {
  pthread_setname_np(pthread_self(), "brigade-backend");
  callers::enrol(members_.global_ranks[members_.rank]);
  Lock lock(mutex_);
  while (!closed_) {
    if (jobs_ == 0 || !turn_is_free()) {
      callers::take_role(callers::Role::helper);
      for_workers_.wait(lock);
      callers::take_role(callers::Role::caller);
    } else if (next() != line_.end()) {
      const bool crowded = workers_.size() - dependable_workers_ >= 2;
      if (!crowded || stays_unchanged(lock, time_before_more_threads)) run(lock, next(), true);
    } else {
      const auto hold = ballot_->is_in_use(started_ + 1) ? later_hold : first_hold;
      if (line_.front().passed || stays_unchanged(lock, hold)) run(lock, agree_on_next(lock), true);
    }
  }
}

// Whether, for that long, no job starts and the next job is neither freed nor held up.
bool Queue::stays_unchanged(Lock& lock, Clock::duration time) {
  const auto state = [&] { return std::tuple(started_, turn_, next() == line_.end()); };
  return !for_workers_.wait_for(lock, time, [&, before = state()] { return state() != before; });
}

// It takes the turn, so that nothing starts between this rank's offer and the choice.
Queue::Line::iterator Queue::agree_on_next(Lock& lock) {
  turn_ = std::this_thread::get_id();
  const Position position = started_ + 1;
  Line::iterator agreed;
  const auto is_agreed = [&] {
    Lock inner(mutex_);
    Ballot::Offer offer{{}, next() == line_.end()};
    for (const auto entry : candidates()) offer.origins.push_back(entry->origin());
    const auto choice = call_unlocked(inner, [&] { return ballot_->poll(position, offer); });
    if (!choice && ballot_->has_offered(position)) return false;
    agreed = next();
    for (const auto entry : candidates()) {
      if (entry->origin() == choice) agreed = entry;
    }
    return agreed != line_.end();
  };
  const auto timeout_message = [&] {
    return cat(members_.describe(members_.rank), " holds the next collective of group \"",
               members_.name, "\" for a future's callback, but that did not return, and the other ",
               "ranks did not come to a collective that this rank has");
  };
  try {
    const auto wait_policy = members_.wait_policy.checking(
        members_.watch_for_deaths(members_.describe_stall("a collective", "")));
    call_unlocked(lock, [&] { wait_until(is_agreed, timeout_message, wait_policy, fault_); });
    return agreed;
  } catch (const std::exception&) {
    fault_.set(std::current_exception());
    return next();
  }
}

}  // namespace brigade::backend
