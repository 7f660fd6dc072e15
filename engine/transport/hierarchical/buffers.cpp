#include "transport/hierarchical/buffers.h"

#include <brigade/error.h>

#include <algorithm>

#include "device/host.h"
#include "transport/shm/control_block.h"

namespace brigade::hierarchical {

// It lives in zeroed memory, and is never constructed.
struct alignas(64) Buffers::Counter {
  std::atomic<std::uint64_t> beats;
  shm::Futex futex;
};

void Buffers::open(const Waits& waits, std::size_t bytes) {
  const bool grows = bytes > bytes_;
  if (grows) bytes_ = bytes + bytes / 4;  // so that sizes which creep up seldom cost a new one
  const std::size_t size = sizeof(Counter) + bytes_;
  if (node_ == nullptr) {
    if (grows) views_ = {HostDevice({}).allocate(size)};
    return;
  }
  node_->pipeline->ops().number_next(waits.header.sequence);
  if (!grows) return node_->meet(waits.header, waits.policy);
  views_ = node_->share_memory(size, waits.header, waits.policy);
}

std::byte* Buffers::of(int place) const { return views_[place].get() + sizeof(Counter); }

Buffers::Counter& Buffers::counter(int place) const {
  return *reinterpret_cast<Counter*>(views_[place].get());
}

void Buffers::start_beat(const Waits& waits, Network* network) {
  Counter& mine = counter(place());
  const auto behind = [&] {
    std::vector<int> places;
    for (int other = 0; other < std::ssize(views_); ++other) {
      if (counter(other).beats.load() < mine.beats.load()) places.push_back(other);
    }
    return places;
  };
  if (behind().empty()) return;
  const auto sleep = [&](Clock::duration idle, Clock::duration limit) {
    try {
      node_->pipeline->check_alive(waits.header);
    } catch (const Error&) {
      if (!behind().empty()) throw;  // or else it has left with its part done
    }
    if (network != nullptr && network->drive()) limit = std::min(limit, idle / 8);
    const auto prepared = mine.futex.prepare();
    if (!behind().empty()) mine.futex.sleep(prepared, limit);
  };
  wait(
      {[&] { return behind().empty() ? Poll::done : Poll::idle; },
       [&] { return describe_timeout(node_->pipeline->members(), waits.header, behind()); }, sleep},
      waits.policy, waits.fault);
}

void Buffers::end_beat() {
  ++counter(place()).beats;
  for (int other = 0; other < std::ssize(views_); ++other) counter(other).futex.wake();
}

}  // namespace brigade::hierarchical
