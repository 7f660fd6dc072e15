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
  // Only for a process in the caller's space. One that cannot be looked at counts as running.
  State look() const;

  std::string space;  // equal for processes that see each other under the same pids
  std::string host;
  int pid = 0;
  std::string birth;  // tells the process from a later one with its pid
};

// A forked child has none of its parent's threads, and shares its parent's peers. If it tore an
// object down it would hang on the first and confuse the second, so it leaves the object be.
template <class T>
std::shared_ptr<T> owned_by_this_process(std::unique_ptr<T> object) {
  return std::shared_ptr<T>(object.release(), [owner = getpid()](T* pointer) {
    if (getpid() == owner) delete pointer;
  });
}

}  // namespace brigade
