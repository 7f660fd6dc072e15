// A rail is one rank of every host, and the network between those. Its ranks are numbered by their
// hosts.
//
// Only the transport's stream may call it, and every call waits. A long wait also ends, with an
// error, if a rank of this host has failed.
#pragma once

#include <exception>
#include <memory>
#include <span>
#include <vector>

#include "transport/blocking_network.h"
#include "transport/shm/pipeline.h"

namespace brigade::hierarchical {

class Rail : public BlockingNetwork {
 public:
  // `neighbours` are the ranks of this host.
  Rail(const Membership& members, const shm::Pipeline& neighbours, HostOpTracker& ops,
       std::unique_ptr<Network> network, std::size_t most_gathered);

  int host() const { return members_.rank; }
  int hosts() const { return members_.size(); }

  // Opens an operation, once all of this host's ranks are in it. Throws unless the other hosts'
  // are in the same one. Returns the host that said that it `has_root`, if any did.
  int announce(bool has_root);
  // Takes the place of announce() if this host has failed, so that the others learn why.
  void withdraw(const std::exception_ptr& error);
  // The number of ranks on a host. Known after the first announce().
  int ranks_on(int host) const { return sizes_[host]; }

  // `blocks` has room for every rank of the group, and holds those of this host's `ranks`. This
  // fills in the rest.
  void gather_hosts(std::byte* blocks, std::size_t block_bytes, std::span<const int> ranks);

 private:
  std::vector<int> sizes_;
};

}  // namespace brigade::hierarchical
