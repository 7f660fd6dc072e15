// Memory that ranks share is not copied on write. So whoever is about to overwrite it asks whether
// the process has forked, and if so moves elsewhere and leaves the old pages to the child.
#pragma once

#include <pthread.h>

#include <atomic>
#include <cstdint>

namespace brigade {

// How often this process has forked since the first call. Any thread may ask.
inline std::uint64_t forks() {
  static std::atomic<std::uint64_t> count{0};
  [[maybe_unused]] static const int counting = pthread_atfork([] { ++count; }, nullptr, nullptr);
  return count.load();
}

}  // namespace brigade
