// Tells whether another rank on this host is still there. Any thread may ask, and nothing throws
// but decode().
#pragma once

#include <unistd.h>

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

namespace brigade {

// What it takes to find a process in /proc.
struct Process {
  enum class State : std::uint8_t { running, stopped, gone };

  static Process self();
  static Process decode(std::string_view text);
  std::string encode() const;
  // Only for a process whose `space` is the caller's. If /proc cannot be read, the process counts
  // as running.
  State look() const;

  std::string space;  // equal for processes that see each other under the same pids
  std::string host;
  int pid = 0;
  std::string birth;  // its start time, which tells it from a later process with the same pid
};

// A forked child has none of its parent's threads, and shares its parent's peers. If the child
// destroyed an object, it would hang on those threads and confuse those peers. So only the process
// that called this function ever destroys the object.
template <class T>
std::shared_ptr<T> owned_by_this_process(std::unique_ptr<T> object) {
  return std::shared_ptr<T>(object.release(), [owner = getpid()](T* pointer) {
    if (getpid() == owner) delete pointer;
  });
}

}  // namespace brigade
