// Finds the ranks that share memory with this one, and connects them.
#pragma once

#include <memory>

#include "transport/group.h"
#include "transport/shm/fd_exchange.h"
#include "transport/shm/pipeline.h"

namespace brigade::shm {

// The ranks of a channel that have proved that they share memory with this one. Its calls are
// collective among those ranks, and are for the channel's thread.
struct Node {
  // Waits for the others, which compare their headers.
  void meet(const Header& header, const WaitPolicy& wait_policy) const;
  // The same, and each rank brings so many bytes of zeroed memory.
  Views share_memory(std::size_t bytes, const Header& header, const WaitPolicy& wait_policy) const;
  // A node with a pipeline of its own, for the same ranks as a group on one host.
  std::unique_ptr<Node> as_group(const Membership& members) const;

  std::shared_ptr<FdExchange> fd_exchange;
  std::unique_ptr<Pipeline> pipeline;
  // How many reduce beside the caller: this rank's spare cores, or what BRIGADE_THREADS says.
  int threads = 0;
  Driver driver() const { return threads > 0 ? Driver::helper : Driver::caller; }

  // The node's place in the group, as Placement describes it.
  std::vector<int> neighbours{};
  int hosts = 1;
  int rails = 1;
  std::vector<int> rail{};
};

// Collective. Returns null, on every rank, if host tensors must all go by a network: the ranks are
// each alone on a host, BRIGADE_TRANSPORT names a network, or sharing memory failed (with a
// warning). If BRIGADE_TRANSPORT demands shm and that cannot work, it is an error.
std::unique_ptr<Node> connect(Group& group);

}  // namespace brigade::shm
