#include "monitor/laps.h"

#include <algorithm>
#include <utility>

namespace brigade::monitor {
namespace {

// No host gets this many steps ahead of a GPU that is still working.
constexpr std::size_t most_pending = 1024;

float seconds(Clock::duration time) { return std::chrono::duration<float>(time).count(); }

}  // namespace

Laps::Mark Laps::mark(Device& device, Stream stream) {
  return {device.id(), device.time(stream), Clock::now(), Communicating::total(),
          std::this_thread::get_id()};
}

void Laps::close(Device& device, Stream stream) {
  marks_[closed] = mark(device, stream);
  pending_.push_back(std::exchange(marks_, {marks_[closed]}));
}

void Laps::skip() {
  marks_ = {};
  pending_.emplace_back();
}

std::optional<Lap> Laps::oldest() {
  if (pending_.empty()) return std::nullopt;
  const Marks& marks = pending_.front();
  const auto is_comparable = [&](const Mark& one) {
    return one.device && one.device == marks[closed].device;
  };
  if (!std::ranges::all_of(marks, is_comparable) || pending_.size() > most_pending) return Lap{};
  const auto is_ready = [](const Mark& one) { return !one.timer || one.timer->passed(); };
  return std::ranges::all_of(marks, is_ready) ? std::optional(measure(marks)) : std::nullopt;
}

Lap Laps::measure(const Marks& marks) {
  const auto elapsed = [&](Point end) {
    const Mark& from = marks[end - 1];
    const Mark& to = marks[end];
    return std::max(seconds(to.timer ? to.timer->since(*from.timer) : to.time - from.time), 0.0F);
  };
  // A GPU works on while its host waits, so there only the close counts.
  const auto communicating = [&](Point end) {
    const Mark& from = marks[end - 1];
    const Mark& to = marks[end];
    if (to.timer || to.thread != from.thread) return 0.0F;
    return std::clamp(seconds(to.communicating - from.communicating), 0.0F, elapsed(end));
  };
  return {elapsed(opened) - communicating(opened), elapsed(flushed) - communicating(flushed),
          communicating(flushed) + elapsed(closed), communicating(opened)};
}

}  // namespace brigade::monitor
