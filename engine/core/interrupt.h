// Keeps Ctrl-C out of work that must not be left half done.
#pragma once

namespace brigade {

// While an Uninterrupted lives, Ctrl-C does not end the waits of its thread. The signal stays
// pending, and ends a later wait or is raised when the call returns. A deadline or a lost peer
// still ends a wait.
class Uninterrupted {
 public:
  Uninterrupted() { ++depth(); }
  Uninterrupted(const Uninterrupted&) = delete;
  Uninterrupted& operator=(const Uninterrupted&) = delete;
  ~Uninterrupted() { --depth(); }

  static bool is_active() { return depth() > 0; }

 private:
  static int& depth() {
    thread_local int count = 0;
    return count;
  }
};

}  // namespace brigade
