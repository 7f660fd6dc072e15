#include "trace/ring.h"

#include <algorithm>
#include <cstring>

namespace brigade::trace {
namespace {

constexpr auto relaxed = std::memory_order_relaxed;
constexpr auto acquire = std::memory_order_acquire;
constexpr auto release = std::memory_order_release;

// A tag's low bits. A slot is free unless its status is one of the last two.
enum Status : std::uint8_t { completed, aborted, pending, writing };
constexpr std::uint64_t tag_of(std::uint64_t number, Status status) { return number * 4 + status; }
constexpr Status status_of(std::uint64_t tag) { return static_cast<Status>(tag % 4); }

constexpr int most_tries = 64;

using Words = std::array<std::uint64_t, 4>;

}  // namespace

std::uint64_t Ring::add(int op_log, std::uint64_t sequence, std::int64_t step, const Call& call) {
  for (int tries = 0; tries < most_tries; ++tries) {
    const std::uint64_t number = next_.fetch_add(1, relaxed);
    Slot& slot = slots_[number % capacity];
    if (status_of(slot.tag.load(acquire)) >= pending) continue;

    Words detail{};
    call.detail.copy(reinterpret_cast<char*>(detail.data()), sizeof detail);
    slot.tag.store(tag_of(number, writing), relaxed);
    slot.op_log.store(op_log, release);
    slot.sequence.store(sequence, release);
    slot.operation.store(call.operation, release);
    slot.count.store(call.count, release);
    for (std::size_t i = 0; i < detail.size(); ++i) slot.detail[i].store(detail[i], release);
    slot.bucket.store(call.bucket, release);
    slot.step.store(step, release);
    slot.queued.store(Clock::now().time_since_epoch().count(), release);
    slot.started.store(0, release);
    slot.ended.store(0, release);
    slot.tag.store(tag_of(number, pending), release);
    // The next slot was last touched a whole lap ago.
    const auto* next = reinterpret_cast<const char*>(&slots_[(number + 1) % capacity]);
    __builtin_prefetch(next, 1);
    __builtin_prefetch(next + 64, 1);
    return number;
  }
  return 0;
}

Ring::Slot* Ring::pending_slot(std::uint64_t number) {
  Slot& slot = slots_[number % capacity];
  return slot.tag.load(acquire) == tag_of(number, pending) ? &slot : nullptr;
}

void Ring::start(std::uint64_t number, Clock::time_point when) {
  if (Slot* slot = pending_slot(number)) {
    slot->started.store(std::max(when.time_since_epoch().count(), slot->queued.load(relaxed)),
                        release);
  }
}

void Ring::end(std::uint64_t number, Outcome outcome, Clock::time_point when) {
  if (Slot* slot = pending_slot(number)) {
    slot->ended.store(std::max(when.time_since_epoch().count(), slot->queued.load(relaxed)),
                      release);
    slot->tag.store(tag_of(number, outcome == Outcome::completed ? completed : aborted), release);
  }
}

void Ring::abort_all_of(int op_log) {
  const auto now = Clock::now();
  for (const Slot& slot : slots_) {
    const std::uint64_t tag = slot.tag.load(acquire);
    if (status_of(tag) == pending && slot.op_log.load(acquire) == op_log) {
      end(tag / 4, Outcome::aborted, now);
    }
  }
}

std::vector<OpRecord> Ring::tasks(bool pending_only) const {
  const Time epoch =
      wall_time() - std::chrono::nanoseconds(Clock::now().time_since_epoch()).count();
  const auto time = [&](const std::atomic<Clock::rep>& field) -> Time {
    const std::chrono::nanoseconds since(Clock::duration(field.load(acquire)));
    return since.count() == 0 ? 0 : epoch + since.count();
  };
  constexpr std::array outcomes{Outcome::completed, Outcome::aborted, Outcome::pending};

  std::vector<OpRecord> tasks;
  for (const Slot& slot : slots_) {
    const std::uint64_t tag = slot.tag.load(acquire);
    const Status status = status_of(tag);
    if (tag == 0 || status == writing || (pending_only && status != pending)) continue;
    Words words{};
    for (std::size_t i = 0; i < words.size(); ++i) words[i] = slot.detail[i].load(acquire);
    const auto* detail = reinterpret_cast<const char*>(words.data());
    OpRecord task{slot.op_log.load(acquire),
                  slot.sequence.load(acquire),
                  slot.operation.load(acquire),
                  slot.count.load(acquire),
                  {detail, strnlen(detail, sizeof words)},
                  slot.bucket.load(acquire),
                  slot.step.load(acquire),
                  time(slot.queued),
                  time(slot.started),
                  time(slot.ended),
                  outcomes.at(status)};
    if (slot.tag.load(relaxed) / 4 == tag / 4) tasks.push_back(std::move(task));
  }
  std::ranges::sort(tasks, {},
                    [](const OpRecord& task) { return std::pair(task.queued, task.sequence); });
  return tasks;
}

}  // namespace brigade::trace
