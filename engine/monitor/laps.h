// Times one rank's steps. A step runs from the end of one round to the end of the next.
//
// On a GPU the times are those of events in its stream, and are ready some steps later. Nothing
// here ever waits for a GPU. One thread at a time may use a Laps.
#pragma once

#include <array>
#include <deque>
#include <memory>
#include <optional>
#include <thread>

#include "core/wait.h"
#include "device/device.h"

namespace brigade::monitor {

// The parts of one rank's step, in seconds. All are zero for a round that was no training step.
struct Lap {
  float before = 0;     // its own work until the round opens: the optimizer, data and forward
  float backward = 0;   // its own work in the round
  float in_round = 0;   // communicating or waiting for peers, in the round and its close
  float elsewhere = 0;  // communicating before the round, as for buffers or in a collective

  float own() const { return before + backward; }
  float communicating() const { return in_round + elsewhere; }
  float whole() const { return own() + communicating(); }
};

class Laps {
 public:
  // A round calls these three in turn, with the stream that runs its backward.
  void open(Device& device, Stream stream) { marks_[opened] = mark(device, stream); }
  void flush(Device& device, Stream stream) { marks_[flushed] = mark(device, stream); }
  void close(Device& device, Stream stream);
  // In place of close(), for a round that was no training step.
  void skip();
  // In place of close(), for a round that failed. It has no lap, and the next lap has no start.
  void abandon() { marks_ = {}; }

  // The lap of the oldest round that has not been dropped, if its times are ready.
  std::optional<Lap> oldest();
  void drop_oldest() { pending_.pop_front(); }

 private:
  struct Mark {
    std::optional<DeviceId> device{};  // none: the mark was not made
    std::shared_ptr<Timer> timer{};    // null on the host, which uses the fields below
    Clock::time_point time{};
    Clock::duration communicating{};
    std::thread::id thread{};
  };
  enum Point : std::uint8_t { began, opened, flushed, closed };
  using Marks = std::array<Mark, 4>;

  static Mark mark(Device& device, Stream stream);
  static Lap measure(const Marks& marks);

  Marks marks_;
  std::deque<Marks> pending_;
};

}  // namespace brigade::monitor
