// The threads that make a rank's collectives, and whether all of them are blocked. A deadlock is
// certain only if they all are (trace/deadlock.h).
#pragma once

#include <cstdint>
#include <exception>
#include <map>
#include <optional>
#include <string>

namespace brigade {

// While a Blocked lives, its thread can go on only when an operation that an OpLog lists has ended.
// A wait that is in no such scope, as for a GPU or for buffers, is never part of a deadlock.
class Blocked {
 public:
  // False is for a wait that can end in another way, as by a timeout of its own. The thread then
  // does not count as blocked, whatever scopes lie around or inside this one.
  explicit Blocked(bool blocked = true);
  Blocked(const Blocked&) = delete;
  Blocked& operator=(const Blocked&) = delete;
  ~Blocked();

  // A wait calls this every 50 ms, having just found that it cannot go on. It throws a TimeoutError
  // if the wait has been found to be in a deadlock.
  static void still_waiting();
  // That TimeoutError, or null if there is no deadlock. It explains the end of a wait better than
  // the loss of a peer that has left because of the same deadlock.
  static std::exception_ptr deadlock();

 private:
  int& depth_;
};

namespace callers {

enum class Role : std::uint8_t {
  caller,  // a thread that may make a collective at any time, unless it is blocked
  helper,  // brigade's own thread, which only carries out operations that an OpLog lists already
  deputy,  // a framework's thread, such as autograd's, which works only while a caller waits for it
};

// This thread makes collectives as that global rank, for as long as it lives. Costs a few loads.
void enrol(int rank);
// The threads that have enrolled as one rank go on as another.
void renumber(int old_rank, int new_rank);
// Returns the role that this thread had. Every thread starts as a caller.
Role take_role(Role role);
// `is_deputy` is called on each thread that enrols, and says whether that thread is a deputy.
void recognise_deputies(bool (*is_deputy)());

// For each blocked thread, how often its present wait has called still_waiting().
using Polls = std::map<const void*, std::int64_t>;
// The polls of the rank's blocked threads, or nothing if some caller is not blocked. One caller is
// excused if a deputy is blocked, since that caller is waiting for the deputy.
std::optional<Polls> all_blocked(int rank);
// Marks the rank's blocked threads as in the deadlock that `message` describes. They keep waiting.
void mark_deadlocked(int rank, std::string message);
// Makes the waits that mark_deadlocked() has marked throw.
void end_waits(int rank);

}  // namespace callers
}  // namespace brigade
