#include "transport/hierarchical/schedule.h"

#include <algorithm>

namespace brigade::hierarchical {
namespace {

// Sending every host the whole row saves the second trip. Between two hosts it costs no more bytes,
// but each then combines all of it, which only pays while it is small.
bool is_worth_relaying(const Shape& shape, const Topology& topology, const Limits& limits) {
  if (shape.has_row_for_each_rank()) return false;
  const std::size_t hosts = topology.hosts.size();
  const std::size_t whole = (hosts - 1) * shape.count * shape.partial_bytes;
  const std::size_t relayed =
      (hosts - 1) * shape.count * (shape.partial_bytes + shape.result_bytes) / hosts;
  return whole > relayed + limits.trip ||
         shape.count * shape.partial_bytes > topology.rails * limits.notice;
}

std::size_t most_cells(const Shape& shape, const Topology& topology) {
  if (!shape.has_row_for_each_rank()) return 1;
  return std::ranges::max(topology.hosts, {}, &std::vector<int>::size).size();
}

// A rank's buffers hold a block from every host, for several steps. So that they stay small, a
// rail's share is at most a quarter of the limit for a step, even if there are fewer rails.
Slicing slicing_for(const Shape& shape, const Topology& topology, const Limits& limits,
                    bool relays) {
  const std::size_t hosts = topology.hosts.size();
  // All hosts send to one at once, so with many of them shorter messages spare the switch's queues.
  const std::size_t message =
      std::clamp(2 * limits.message / std::max(hosts - 1, 1UL), limits.message / 8, limits.message);
  const std::size_t block = std::min(message, limits.step / std::max(topology.rails, 4) / hosts);
  const int slices = topology.rails * (relays ? topology.host_count() : 1);
  return {shape.count, std::max(shape.partial_bytes, shape.result_bytes), slices,
          block / most_cells(shape, topology) * slices};
}

}  // namespace

Schedule::Schedule(const Shape& shape, const Topology& topology, const Limits& limits)
    : shape_(shape),
      topology_(topology),
      relays_(is_worth_relaying(shape, topology, limits)),
      blocks_(relays_ || shape.has_row_for_each_rank() ? topology.host_count() : 1),
      slicing_(slicing_for(shape, topology, limits, relays_)),
      small_(steps() == 1 && most_cells(shape, topology) * slicing_.width() * shape.partial_bytes <=
                                 limits.notice) {
  for (int block = 0; block < blocks_; ++block) offsets_.push_back(offsets_.back() + room(block));
  for (int host = 0; shape.pattern == Pattern::broadcast && host < topology.host_count(); ++host) {
    if (std::ranges::binary_search(topology.hosts[host], shape.root)) root_host_ = host;
  }
}

std::optional<int> Schedule::sent(int from, int to) const {
  if (shape_.pattern == Pattern::broadcast && from != root_host_) return std::nullopt;
  if (blocks_ == 1) return 0;
  return shape_.pattern == Pattern::all_gather ? from : to;
}

int Schedule::cells(int block) const {
  return shape_.has_row_for_each_rank() ? static_cast<int>(topology_.hosts[block].size()) : 1;
}

Cell Schedule::cell(std::size_t step, int rail, int block, int index) const {
  if (!shape_.has_row_for_each_rank()) return {0, slicing_.slice(step, rail * blocks_ + block)};
  return {topology_.hosts[block][index], slicing_.slice(step, rail)};
}

}  // namespace brigade::hierarchical
