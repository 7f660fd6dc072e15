// What fork() means for the engine's state.
#pragma once

#include <pthread.h>

#include <atomic>
#include <cstdint>

namespace brigade {

// How often this process has forked since the first call. Any thread may ask.
//
// Memory that ranks share is not copied on write. So code that is about to overwrite such memory
// checks this count, and after a fork moves elsewhere and leaves the old pages to the child.
inline std::uint64_t forks() {
  static std::atomic<std::uint64_t> count{0};
  [[maybe_unused]] static const int counting = pthread_atfork([] { ++count; }, nullptr, nullptr);
  return count.load();
}

// The process's one object of a type, for state that fork and exit handlers must reach. Its `mutex`
// is held across a fork, and the child calls its reset_in_child(). The object is never destroyed,
// since threads and groups may outlive static objects.
template <class State>
State& process_wide() {
  static State* const instance = [] {
    pthread_atfork([] { process_wide<State>().mutex.lock(); },
                   [] { process_wide<State>().mutex.unlock(); },
                   [] {
                     process_wide<State>().reset_in_child();
                     process_wide<State>().mutex.unlock();
                   });
    return new State;
  }();
  return *instance;
}

}  // namespace brigade
