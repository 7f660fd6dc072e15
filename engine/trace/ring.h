// The last few thousand tasks of a rank. Any thread may write or read at any time, and writing
// takes no lock, allocation or system call.
//
// A writer owns a slot from claiming it until it ends the task. It marks the slot's tag as being
// written, stores the fields, and then publishes the tag. A reader keeps a copy only if the tag is
// the same before and after. Field stores release and field loads acquire, so a reader that sees
// a new field also sees that the tag has changed.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <string_view>
#include <vector>

#include "core/wait.h"
#include "trace/state.h"

namespace brigade::trace {

// Describes a task as it is queued.
struct Call {
  const char* operation = "";  // a literal: only the pointer is kept
  std::uint64_t count = 0;
  std::string_view detail{};  // its first 32 bytes are kept
  std::int64_t bucket = -1;
};

class Ring {
 public:
  static constexpr std::size_t capacity = 4096;

  // Returns the record's number. A pending task is never overwritten, so if the ring is full of
  // pending tasks a new task goes unrecorded, and its number means nothing to the calls below.
  std::uint64_t add(int op_log, std::uint64_t sequence, std::int64_t step, const Call& call);
  void start(std::uint64_t number, Clock::time_point when);
  void end(std::uint64_t number, Outcome outcome, Clock::time_point when);
  void abort_all_of(int op_log);

  // Oldest first.
  std::vector<OpRecord> tasks(bool pending_only) const;

 private:
  struct alignas(64) Slot {
    std::atomic<std::uint64_t> tag;  // the record's number and its status; zero while unused
    std::atomic<int> op_log;
    std::atomic<std::uint64_t> sequence;
    std::atomic<const char*> operation;
    std::atomic<std::uint64_t> count;
    std::array<std::atomic<std::uint64_t>, 4> detail;
    std::atomic<std::int64_t> bucket;
    std::atomic<std::int64_t> step;
    std::atomic<Clock::rep> queued;
    std::atomic<Clock::rep> started;
    std::atomic<Clock::rep> ended;
  };

  Slot* pending_slot(std::uint64_t number);

  std::atomic<std::uint64_t> next_{1};
  std::vector<Slot> slots_{capacity};
};

}  // namespace brigade::trace
