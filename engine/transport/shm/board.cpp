#include "transport/shm/board.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <climits>

namespace brigade::shm {

static_assert(std::atomic<std::uint64_t>::is_always_lock_free, "a lock would not cross processes");

void Bell::sleep(Clock::duration limit) {
  const auto nanoseconds = std::chrono::nanoseconds(limit).count();
  const timespec span{nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000};
  syscall(SYS_futex, &listening_, FUTEX_WAIT, 1, &span, nullptr, 0);
}

void Bell::ring() {
  if (listening_.load() != 0 && listening_.exchange(0) != 0) {
    syscall(SYS_futex, &listening_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }
}

void Board::arrive() {
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  pthread_mutex_init(&lifeline_, &attributes);
  pthread_mutexattr_destroy(&attributes);
  pthread_mutex_lock(&lifeline_);
  standing_.store(Standing::present);
}

void Board::depart() {
  auto present = Standing::present;
  standing_.compare_exchange_strong(present, Standing::left);
  pthread_mutex_unlock(&lifeline_);
}

void Board::fail(Standing standing, const std::string& reason) {
  if (standing_.load() != Standing::present) return;
  reason.copy(reason_.data(), reason_.size() - 1);
  standing_.store(standing);
}

Standing Board::standing() {
  if (standing_.load() == Standing::present) {
    const int result = pthread_mutex_trylock(&lifeline_);
    if (result == EOWNERDEAD) {
      standing_.store(Standing::dead);
      pthread_mutex_consistent(&lifeline_);
    }
    if (result == EOWNERDEAD || result == 0) pthread_mutex_unlock(&lifeline_);
  }
  return standing_.load();
}

}  // namespace brigade::shm
