// A rail's network: one rank of every host, numbered by their hosts.
//
// Every operation opens with a **notice** from each host to each other. It holds the header, which
// the hosts compare before they take in anything else, and small data goes with it. A host
// that has failed sends its reason instead.
//
// It is for one thread at a time. A wait that fails sets the fault, and throws.
#pragma once

#include <deque>
#include <exception>
#include <memory>
#include <span>
#include <vector>

#include "transport/hierarchical/waits.h"
#include "transport/network.h"

namespace brigade::hierarchical {

class Rail {
 public:
  // A host that times out on one of its own ranks can name that rank, where the others could name
  // only the host. So they give it this much longer to say so.
  static constexpr std::chrono::seconds grace{1};

  // A notice can carry `most_data` bytes.
  Rail(Membership members, std::unique_ptr<Network> network, std::size_t most_data);

  Network& network() const { return *network_; }
  const std::shared_ptr<std::byte>& memory() const { return memory_; }

  // Exchanges the notices, and with them these small messages. It throws
  // unless all hosts are in the same operation.
  void open(const Waits& waits, std::span<const Transfer> sends,
            std::span<const Transfer> receives);
  // Sends a notice that this host has failed, and why. It may come before or after open().
  void withdraw(const std::exception_ptr& error);
  void finish(Request& request, const Waits& waits, WaitKind kind = WaitKind::transfer) const;

 private:
  struct Notice;
  class Listening;
  // Notices arrive in three boxes for each host, in turn, and leave from a fourth.
  static constexpr int inboxes = 3;
  static constexpr int outbox = inboxes;

  std::byte* box(int which, int host) const;
  void expect_notices();
  std::unique_ptr<Request> send_notices(const Notice& notice, std::span<const Transfer> data);
  // Throws the reason, if the notice there is of a failure.
  void heed(int which, int host, const Header& header) const;
  void deliver(Request& notices) const;

  const Membership members_;
  const std::size_t box_bytes_;
  const std::shared_ptr<std::byte> memory_;
  const std::unique_ptr<Network> network_;
  int turn_ = 0;                                   // the inbox of the next operation
  std::deque<std::unique_ptr<Request>> expected_;  // its notices, and those that follow
};

}  // namespace brigade::hierarchical
