// One rank of every host, and the network between them.
#pragma once

#include <exception>
#include <memory>
#include <span>
#include <vector>

#include "device/host.h"
#include "transport/header.h"
#include "transport/network.h"
#include "transport/shm/pipeline.h"

namespace brigade::hierarchical {

// For the transport's stream alone. Its calls wait, and number the ranks by their hosts.
class Rail {
 public:
  // `neighbours` are the ranks of this host.
  Rail(Membership members, shm::Pipeline& neighbours, std::size_t most_gathered, HostDevice& device,
       std::unique_ptr<Network> network);

  int host() const { return members_.rank; }
  int hosts() const { return members_.size(); }
  Network& network() { return *network_; }

  // Opens an operation, once all of this host's ranks are in it. Throws unless the other hosts'
  // are in the same one. Returns the host that said that it `has_root`, if any did.
  int announce(const Header& header, bool has_root);
  // Takes the place of announce() if this host has failed, so that the others learn why.
  void withdraw(const std::exception_ptr& error);
  // The number of ranks on a host. Known after the first announce().
  int ranks_on(int host) const { return sizes_[host]; }

  void broadcast(void* data, std::size_t bytes, int root);
  void allreduce_or(std::span<std::uint8_t> flags);

  // Memory that the network may use. It lasts until the next call.
  std::byte* stage(std::size_t bytes);
  void finish(Request& request);

 private:
  struct Notice;
  std::span<const Notice> exchange(Notice mine, const WaitPolicy& wait_policy);
  void finish(Request& request, WaitKind kind, const WaitPolicy& wait_policy);
  WaitPolicy watchful();

  Membership members_;
  shm::Pipeline& neighbours_;
  std::size_t most_gathered_;
  HostDevice& device_;
  std::unique_ptr<Network> network_;
  std::vector<int> sizes_;
  Header header_;
  std::uint64_t next_sequence_ = 0;
  std::shared_ptr<std::byte> stage_;
  std::size_t stage_bytes_ = 0;
};

}  // namespace brigade::hierarchical
