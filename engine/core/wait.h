// The one way that brigade waits for a peer: abortable, with a deadline, and asleep when idle.
#pragma once

#include <brigade/error.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

namespace brigade {

using Clock = std::chrono::steady_clock;

// A thread that finds that more than this has passed between two looks at the clock was suspended,
// perhaps with its whole job. The rest of that time counts towards no deadline.
constexpr Clock::duration longest_gap = std::chrono::seconds(1);

// The time since its making, less suspensions. It must be read more often than `longest_gap`.
class WaitingTime {
 public:
  explicit WaitingTime(Clock::time_point start = Clock::now()) : looked_(start) {}
  Clock::duration elapsed(Clock::time_point now = Clock::now()) {
    return elapsed_ += std::min(now - std::exchange(looked_, now), longest_gap);
  }

 private:
  Clock::time_point looked_;
  Clock::duration elapsed_{};
};

// A timeout that is fixed, or that follows a value which any thread may change.
class WaitLimit {
 public:
  using Duration = std::chrono::milliseconds;

  WaitLimit() = default;
  template <class Rep, class Period>
  WaitLimit(std::chrono::duration<Rep, Period> fixed) : fixed_(fixed) {}
  explicit WaitLimit(std::shared_ptr<const std::atomic<Duration>> followed)
      : followed_(std::move(followed)) {}

  Duration now() const { return followed_ ? fixed_ + followed_->load() : fixed_; }
  friend WaitLimit operator+(WaitLimit limit, Duration more) {
    limit.fixed_ += more;
    return limit;
  }

 private:
  Duration fixed_{};
  std::shared_ptr<const std::atomic<Duration>> followed_;
};

struct WaitPolicy {
  // How long a wait may go without progress.
  WaitLimit timeout{};
  // Called now and then during a long wait. It throws to end the wait, as for Ctrl-C.
  std::function<void()> interrupt{};
  // Asks the peers why a wait has failed. The answer follows the error's message.
  std::function<std::string()> explain{};
  // The waiter may share its core with a thread that computes, and not just with one that waits.
  bool beside_compute = false;

  // Lets other threads run for a moment. Returns false if the waiter had better sleep.
  bool try_yield() const;
  std::string explanation() const { return explain ? explain() : std::string(); }
  // The error for a wait that has run out. `message` says what waited, and for whom.
  TimeoutError timed_out(const std::string& message) const;
  // The same policy, but a long wait also calls `check` now and then.
  WaitPolicy checking(std::function<void()> check) const;
  // The same policy, with another timeout if one is given.
  WaitPolicy within(const std::optional<WaitLimit>& limit) const {
    return {limit.value_or(timeout), interrupt, explain, beside_compute};
  }
};

// The first error that broke a channel. Every wait on that channel throws it from then on.
class Fault {
 public:
  void set(std::exception_ptr error);
  bool is_set() const { return set_.load(std::memory_order_acquire); }
  std::exception_ptr error() const { return is_set() ? error_ : nullptr; }
  void check() const;

 private:
  std::mutex mutex_;
  std::atomic<bool> set_{false};
  std::exception_ptr error_;
};

std::string message_of(const std::exception_ptr& error);
// What later calls are to throw for it. Any exception but an Error, such as Python's for Ctrl-C,
// can be raised only once, and is put in words.
std::exception_ptr lasting(const std::exception_ptr& error);

template <class Kind>
bool is_a(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& exception) {
    return dynamic_cast<const Kind*>(&exception) != nullptr;
  }
}

// While one lives, its thread is communicating or waiting for a peer, and not doing its own work.
class Communicating {
 public:
  Communicating();
  Communicating(const Communicating&) = delete;
  Communicating& operator=(const Communicating&) = delete;
  ~Communicating();

  // How long the calling thread has been so, in those that have ended. It counts from the
  // thread's first call of this, so that other threads need not read the clock.
  static Clock::duration total();
};

enum class Poll : std::uint8_t { idle, progressed, done };

// A sleep that grows with the time already spent `idle`, up to `limit`.
void nap(Clock::duration idle, Clock::duration limit);

// Something to wait for.
struct Awaited {
  // Does what can be done without waiting.
  std::function<Poll()> poll;
  // What is waiting and for whom, to stand before "within 30 s".
  std::function<std::string()> timeout_message;
  // Sleeps until poll() may have news, for `limit` at most.
  std::function<void(Clock::duration idle, Clock::duration limit)> sleep = nap;
};

// Polls until done. Throws the fault, once that is set; anything else that ends the wait early, a
// TimeoutError included, becomes the fault.
void wait(const Awaited& awaited, const WaitPolicy& wait_policy, Fault& fault);

// The same as wait(), for a condition that must be asked again and again.
void wait_until(const std::function<bool()>& condition,
                const std::function<std::string()>& timeout_message, const WaitPolicy& wait_policy,
                Fault& fault);

}  // namespace brigade
