#include "core/caller.h"

#include <brigade/error.h>

#include <atomic>
#include <mutex>
#include <utility>
#include <vector>

#include "core/forks.h"

namespace brigade {
namespace {

using callers::Role;

constexpr int no_rank = -1;
constexpr int several_ranks = -2;  // its wait may be another rank's, so it never counts as blocked
constexpr std::int64_t told_to_end = -1;  // in place of a count of polls

// It has no destructor, so a wait may use it while the process exits.
struct Thread {
  std::atomic<int> rank{no_rank};
  std::atomic<Role> role{Role::caller};
  std::atomic<std::int64_t> polls{0};  // zero unless the thread is blocked
  std::atomic<bool> deadlocked{false};
  int blocked_scopes = 0;
  int free_scopes = 0;

  void forget_wait() {
    polls.store(0, std::memory_order_relaxed);
    deadlocked.store(false, std::memory_order_relaxed);
  }
};
thread_local Thread this_thread;

struct Registry {
  std::mutex mutex;
  std::vector<Thread*> threads;
  bool (*is_deputy)() = nullptr;
  std::string message;  // of the latest deadlock

  void reset_in_child() {
    threads.clear();
    this_thread.rank = no_rank;
  }
};

Registry& registry() { return process_wide<Registry>(); }

struct Resignation {
  ~Resignation() {
    const std::lock_guard lock(registry().mutex);
    std::erase(registry().threads, &this_thread);
  }
};

}  // namespace

Blocked::Blocked(bool blocked)
    : depth_(blocked ? this_thread.blocked_scopes : this_thread.free_scopes) {
  ++depth_;
  this_thread.forget_wait();
}

Blocked::~Blocked() {
  --depth_;
  this_thread.forget_wait();
}

void Blocked::still_waiting() {
  if (this_thread.blocked_scopes == 0 || this_thread.free_scopes > 0) return;
  if (this_thread.polls++ != told_to_end) return;
  if (const auto error = deadlock()) std::rethrow_exception(error);
}

std::exception_ptr Blocked::deadlock() {
  if (!this_thread.deadlocked) return nullptr;
  const std::lock_guard lock(registry().mutex);
  return std::make_exception_ptr(TimeoutError(registry().message));
}

namespace callers {

void enrol(int rank) {
  const int before = this_thread.rank.load(std::memory_order_relaxed);
  if (before == rank || before == several_ranks) return;
  this_thread.rank = before == no_rank ? rank : several_ranks;
  if (before != no_rank) return;
  thread_local const Resignation at_exit;
  const std::lock_guard lock(registry().mutex);
  registry().threads.push_back(&this_thread);
  const auto is_deputy = registry().is_deputy;
  if (is_deputy != nullptr && is_deputy()) take_role(Role::deputy);
}

void renumber(int old_rank, int new_rank) {
  const std::lock_guard lock(registry().mutex);
  for (auto* thread : registry().threads) {
    if (thread->rank == old_rank) thread->rank = new_rank;
  }
}

Role take_role(Role role) {
  const Role before = this_thread.role.load(std::memory_order_relaxed);
  this_thread.role.store(role, std::memory_order_relaxed);
  return before;
}

void recognise_deputies(bool (*is_deputy)()) {
  const std::lock_guard lock(registry().mutex);
  registry().is_deputy = is_deputy;
}

std::optional<Polls> all_blocked(int rank) {
  const std::lock_guard lock(registry().mutex);
  Polls blocked;
  int free_callers = 0;
  bool has_blocked_deputy = false;
  for (const Thread* thread : registry().threads) {
    const Role role = thread->role;
    const int its_rank = thread->rank;
    if (role == Role::helper || (its_rank != rank && its_rank != several_ranks)) continue;
    if (const std::int64_t polls = thread->polls; polls > 0 && its_rank == rank) {
      blocked[thread] = polls;
      has_blocked_deputy |= role == Role::deputy;
    } else if (role == Role::caller) {
      ++free_callers;
    }
  }
  if (blocked.empty() || free_callers > (has_blocked_deputy ? 1 : 0)) return std::nullopt;
  return blocked;
}

void mark_deadlocked(int rank, std::string message) {
  const std::lock_guard lock(registry().mutex);
  registry().message = std::move(message);
  for (Thread* thread : registry().threads) {
    if (thread->rank != rank || thread->role == Role::helper) continue;
    if (thread->polls > 0) thread->deadlocked = true;
  }
}

void end_waits(int rank) {
  const std::lock_guard lock(registry().mutex);
  for (Thread* thread : registry().threads) {
    if (thread->rank != rank || !thread->deadlocked) continue;
    std::int64_t polls = thread->polls;
    while (polls > 0 && !thread->polls.compare_exchange_weak(polls, told_to_end)) {
    }
  }
}

}  // namespace callers
}  // namespace brigade
