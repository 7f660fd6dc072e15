// Hands segments from rank to rank, as descriptors over a local socket.
//
// It is for one thread at a time. A peer that cannot be reached is an Error.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "core/membership.h"
#include "transport/shm/segment.h"

namespace brigade::shm {

// The socket has a random name in the abstract namespace, so it leaves no file behind. A message
// counts only if it comes from this user, and from a peer's socket.
class FdExchange {
 public:
  FdExchange();

  const std::string& address() const { return address_; }
  // Takes the ranks of this host and their addresses. Throws if one of them cannot be reached.
  void meet(Membership members, std::vector<std::string> addresses);

  // Sends `mine` to every peer, and maps the `bytes` that each of them sends. This rank's own entry
  // is null. Collective, and the ranks must meet in some other way between two exchanges.
  Views exchange(const Segment& mine, std::size_t bytes);
  // The same, with a view of `mine` too.
  Views share(const Segment& mine, std::size_t bytes);

 private:
  bool send(int rank, const Segment& segment);
  bool receive(std::span<std::shared_ptr<std::byte>> views, std::size_t bytes);

  Membership members_;
  Descriptor socket_;
  std::string address_;
  std::vector<std::string> addresses_;
};

}  // namespace brigade::shm
