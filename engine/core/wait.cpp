#include "core/wait.h"

#include <brigade/error.h>

#include <algorithm>
#include <thread>
#include <utility>

#include "core/caller.h"
#include "core/text.h"

namespace brigade {
namespace {

using namespace std::chrono_literals;

// A peer in the same operation answers within the first span. Yielding through the second lets a
// peer that shares this core run, and still spares a wake-up. After that, sleep.
constexpr Clock::duration spin_time = 3us;
constexpr Clock::duration yield_time = 200us;
// How soon a sleeper notices a fault, an interrupt or a dead peer.
constexpr Clock::duration longest_sleep = 50ms;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// A yield hands a thread that computes a whole time slice, where a sleeper would have been woken
// ahead of it. So after one slow yield, a waiter beside it sleeps instead for a while. Among ranks
// that only wait for each other, the wake-ups would cost more than they save.
constexpr Clock::duration slow_yield = 1ms;
constexpr Clock::duration crowded_time = 100ms;

struct Account {
  bool wanted = false;
  int depth = 0;
  std::optional<Clock::time_point> since{};
  Clock::duration total{};
};
thread_local Account account;

void poll_until_done(const Awaited& awaited, const WaitPolicy& wait_policy, const Fault& fault) {
  WaitingTime idling(Clock::time_point{});
  Clock::time_point interrupt_checked{};
  for (Poll last = Poll::progressed;;) {
    const Poll state = awaited.poll();
    if (state == Poll::done) return;
    fault.check();
    if (state == Poll::idle) {
      const auto now = Clock::now();
      if (last != Poll::idle) idling = WaitingTime(interrupt_checked = now);
      const auto idle = idling.elapsed(now);
      if (idle < spin_time) {
        relax();
      } else if (idle >= wait_policy.timeout.now()) {
        throw wait_policy.timed_out(awaited.timeout_message());
      } else if (idle >= yield_time || !wait_policy.try_yield()) {
        awaited.sleep(idle, longest_sleep);
      }
      if (now - interrupt_checked >= longest_sleep) {
        interrupt_checked = now;
        Blocked::still_waiting();
        if (wait_policy.interrupt) wait_policy.interrupt();
      }
    }
    last = state;
  }
}

}  // namespace

bool WaitPolicy::try_yield() const {
  if (!beside_compute) {
    std::this_thread::yield();
    return true;
  }
  thread_local Clock::time_point crowded_until{};
  const auto start = Clock::now();
  if (start < crowded_until) return false;
  std::this_thread::yield();
  if (const auto end = Clock::now(); end - start > slow_yield) crowded_until = end + crowded_time;
  return true;
}

TimeoutError WaitPolicy::timed_out(const std::string& message) const {
  return TimeoutError(cat(message, " within ", describe_seconds(timeout.now()),
                          ". If that is healthy, raise the timeout (BRIGADE_TIMEOUT).",
                          explanation()));
}

WaitPolicy WaitPolicy::checking(std::function<void()> check) const {
  WaitPolicy result = *this;
  if (!check) return result;
  result.interrupt = [first = interrupt, second = std::move(check)] {
    if (first) first();
    second();
  };
  return result;
}

void Fault::set(std::exception_ptr error) {
  const std::lock_guard lock(mutex_);
  if (error_) return;
  error_ = std::move(error);
  set_.store(true, std::memory_order_release);
}

void Fault::check() const {
  if (is_set()) std::rethrow_exception(error_);
}

std::string message_of(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& exception) {
    return exception.what();
  }
}

std::exception_ptr lasting(const std::exception_ptr& error) {
  if (is_a<Error>(error)) return error;
  return std::make_exception_ptr(Error(cat("a wait was cut short: ", message_of(error))));
}

Communicating::Communicating() {
  if (account.depth++ == 0 && account.wanted) account.since = Clock::now();
}

Communicating::~Communicating() {
  if (--account.depth == 0 && account.since) account.total += Clock::now() - *account.since;
}

Clock::duration Communicating::total() {
  account.wanted = true;
  return account.total;
}

void nap(Clock::duration idle, Clock::duration limit) {
  std::this_thread::sleep_for(std::min(idle / 16, limit));
}

void wait(const Awaited& awaited, const WaitPolicy& wait_policy, Fault& fault) {
  const Communicating communicating;
  try {
    poll_until_done(awaited, wait_policy, fault);
  } catch (const Error&) {
    const auto deadlock = Blocked::deadlock();
    fault.set(deadlock ? deadlock : std::current_exception());
    if (deadlock) std::rethrow_exception(deadlock);
    throw;
  } catch (const std::exception&) {
    fault.set(lasting(std::current_exception()));
    throw;
  }
}

void wait_until(const std::function<bool()>& condition,
                const std::function<std::string()>& timeout_message, const WaitPolicy& wait_policy,
                Fault& fault) {
  wait({[&] { return condition() ? Poll::done : Poll::idle; }, timeout_message}, wait_policy,
       fault);
}

}  // namespace brigade
