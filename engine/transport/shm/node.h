// Finds the ranks that share memory with this one, and connects them.
#pragma once

#include <memory>

#include "transport/group.h"
#include "transport/shm/fd_exchange.h"
#include "transport/shm/pipeline.h"

namespace brigade::shm {

// The ranks of a group that have proved that they share memory with this one.
struct Node {
  std::unique_ptr<FdExchange> fd_exchange;
  std::unique_ptr<Pipeline> pipeline;
  // How many reduce beside the caller: this rank's spare cores, or what BRIGADE_THREADS says.
  int threads = 0;
  Driver driver() const { return threads > 0 ? Driver::helper : Driver::caller; }

  // Its place in the group, as Placement describes it.
  std::vector<int> neighbours;
  int hosts = 1;
  int rails = 1;
  std::vector<int> rail;
};

// How the caller uses the node's tasks, if the group is on several hosts.
enum class Reach : std::uint8_t {
  many_hosts,  // as parts of operations between hosts, which are traced as a whole
  each_host,   // as operations of their own
};

// Collective. Returns null, on every rank, if host tensors must all go by a network: the ranks are
// each alone on a host, BRIGADE_TRANSPORT names a network, or sharing memory
// failed (with a warning). If BRIGADE_TRANSPORT demands shm and that cannot work, it is an error.
// A stage of its pipeline holds so many of the group's `chunks`.
std::unique_ptr<Node> connect(Group& group, Reach reach, int chunks = 1);

}  // namespace brigade::shm
