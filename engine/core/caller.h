// The threads that make a rank's collectives, and whether all of them are blocked. A deadlock is
// certain only then (trace/deadlock.h).
#pragma once

#include <cstdint>
#include <exception>
#include <map>
#include <optional>
#include <string>

namespace brigade {

// While one lives, its thread can go on only when an operation that an OpLog lists has ended.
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
  // That error, or null. It explains a wait's end better than a peer that has left because of it.
  static std::exception_ptr deadlock();

 private:
  int& depth_;
};

namespace callers {

enum class Role : std::uint8_t {
  caller,  // it may make a collective at any time, unless it is blocked
  helper,  // brigade's own, and it only carries out operations that are listed already
  deputy,  // a framework's, which works only while a caller waits for it
};

// This thread makes collectives as that global rank, for as long as it lives. Costs a few loads.
void enrol(int rank);
// Returns the role that this thread had. Every thread starts as a caller.
Role take_role(Role role);
// A thread is asked this as it enrols.
void recognise_deputies(bool (*is_deputy)());

// For each blocked thread, how often its present wait has called still_waiting().
using Polls = std::map<const void*, std::int64_t>;
// Nothing, unless all of the rank's callers are blocked, but for one that a blocked deputy serves.
std::optional<Polls> all_blocked(int rank);
// The rank's blocked threads are in a deadlock, which the message describes. They wait on.
void mark_deadlocked(int rank, std::string message);
// Ends the waits that are marked so.
void end_waits(int rank);

}  // namespace callers
}  // namespace brigade
