#include "transport/shm/control_block.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <climits>

namespace brigade::shm {

static_assert(std::atomic<std::uint64_t>::is_always_lock_free, "a lock would not cross processes");

void Futex::sleep(std::uint32_t prepared, Clock::duration limit) {
  const auto nanoseconds = std::chrono::nanoseconds(limit).count();
  const timespec span{nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000};
  syscall(SYS_futex, &word_, FUTEX_WAIT, prepared, &span, nullptr, 0);
}

// If the exchange fails, another thread has woken the sleepers since the load.
void Futex::wake() {
  auto seen = word_.load();
  if (seen % 2 != 0 && word_.compare_exchange_strong(seen, seen + 1)) {
    syscall(SYS_futex, &word_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }
}

void Presence::arrive() {
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  pthread_mutex_init(&lifeline_, &attributes);
  pthread_mutexattr_destroy(&attributes);
  pthread_mutex_lock(&lifeline_);
  status_.store(PeerStatus::present);
}

void Presence::depart() {
  end(PeerStatus::left);
  pthread_mutex_unlock(&lifeline_);
}

void Presence::end(PeerStatus status, const std::string& reason) {
  if (status_.load() > PeerStatus::present) return;
  reason.copy(reason_.data(), reason_.size() - 1);
  status_.store(status);
}

PeerStatus Presence::status() {
  if (status_.load() == PeerStatus::present) {
    const int result = pthread_mutex_trylock(&lifeline_);
    if (result == EOWNERDEAD) {
      status_.store(PeerStatus::dead);
      pthread_mutex_consistent(&lifeline_);
    }
    if (result == EOWNERDEAD || result == 0) pthread_mutex_unlock(&lifeline_);
  }
  return status_.load();
}

}  // namespace brigade::shm
