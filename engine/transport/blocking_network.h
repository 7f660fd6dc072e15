// A Network's collectives for the work on a host stream. They wait for their end, and take any
// memory: the network itself only sees a buffer that is never freed after a failure.
//
// Only the stream's thread may call it. A wait that fails sets the device's fault, and throws.
#pragma once

#include <memory>
#include <span>
#include <utility>

#include "transport/network.h"
#include "transport/op_tracker.h"

namespace brigade {

class BlockingNetwork {
 public:
  // `members` are the network's ranks. Up to `most_gathered` bytes of flags take a single trip.
  BlockingNetwork(Membership members, HostOpTracker& ops, std::unique_ptr<Network> network,
                  std::size_t most_gathered)
      : members_(std::move(members)),
        ops_(ops),
        network_(std::move(network)),
        most_gathered_(most_gathered) {}

  const Membership& members() const { return members_; }

  // These mean what Transport's do.
  void broadcast(void* data, std::size_t bytes, int root);
  void all_gather(void* blocks, std::size_t block_bytes);
  void allreduce_or(std::span<std::uint8_t> flags);

  // Opens an operation: returns every rank's value, however late the peers are. The result lasts
  // until the next call.
  template <class Value>
  std::span<const Value> meet(const Value& mine) {
    finish(*start_gather(&mine, sizeof mine), WaitKind::arrival);
    return {reinterpret_cast<const Value*>(buffer_.get()), members_.global_ranks.size()};
  }

  // For a caller that keeps several requests under way, on the device's memory.
  Network& network() const { return *network_; }
  void finish(Request& request, WaitKind kind = WaitKind::transfer);
  // Such memory. It lasts until the next call of any collective above.
  std::byte* buffer(std::size_t bytes);

 protected:
  std::unique_ptr<Request> start_gather(const void* mine, std::size_t bytes);

  const Membership members_;
  HostOpTracker& ops_;

 private:
  std::unique_ptr<Network> network_;
  std::size_t most_gathered_;
  std::shared_ptr<std::byte> buffer_;
  std::size_t buffer_bytes_ = 0;
};

}  // namespace brigade
