// Messages between ranks on any hosts: all that brigade asks of MPI or of Gloo.
//
// If a peer is lost, a request's done() throws a PeerError.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "core/rendezvous.h"
#include "core/wait.h"

namespace brigade {

// An operation under way. If it is dropped unfinished, see Network::can_cancel().
class Request {
 public:
  virtual ~Request() = default;
  // Drives the operation, and says whether it has finished. It may wait for a moment.
  virtual bool done() = 0;
  // Sleeps until the operation ends, for `limit` at most. Returns false at once if the operation
  // moves only while done() is called.
  virtual bool sleep(Clock::duration /*limit*/) { return false; }
  // The ranks that have not been heard from, if the library can tell.
  virtual std::vector<int> missing() { return {}; }
  // The wait for it has timed out, and the peers should not go on waiting for this rank.
  virtual void give_up() {}
};

struct Transfer {
  int peer = 0;
  const std::byte* data = nullptr;  // a receive writes there
  std::size_t bytes = 0;            // never 0
};

// Between two ranks, the messages with one tag meet their receives in order.
enum class Tag : std::uint8_t {
  notice,  // of a few MiB at most. It may be shorter than its receive, as no other may.
  small,   // data that follows a notice at once
  partial,
  result,
};
constexpr int tag_count = 4;

// One conversation, driven by one thread at a time. No call waits, or throws for a lost peer.
class Network {
 public:
  virtual ~Network() = default;
  virtual const char* name() const = 0;

  virtual std::unique_ptr<Request> send(Tag tag, std::span<const Transfer> transfers) = 0;
  virtual std::unique_ptr<Request> receive(Tag tag, std::span<const Transfer> transfers) = 0;

  // The size of the messages that a long transfer is best cut into (docs/reference/launching.md).
  virtual std::size_t message_bytes() const { return 1 << 20; }
  // Moves the messages on. False if the library does that by itself.
  virtual bool drive() { return false; }
  // Whether dropping a request ends all use of its memory. If not, that must never be freed.
  virtual bool can_cancel() const { return false; }
  // This rank has failed. If the library can, it ends the peers' waits for it.
  virtual void hang_up() {}
};

// What a request waits on. A peer may be minutes late for the first, and that wait must cost no
// CPU. The second starts when all have arrived, and may move only as fast as it is polled.
enum class WaitKind : std::uint8_t { arrival, transfer };

// The abortable wait, for a request. `timeout_message` words the timeout, given the missing ranks.
void wait_for(Request& request, WaitKind kind,
              const std::function<std::string(std::span<const int>)>& timeout_message,
              const WaitPolicy& wait_policy, Fault& fault);

// Lets ranks that have a network meet without a store.
std::unique_ptr<Rendezvous> network_rendezvous(std::unique_ptr<Network> network,
                                               Membership members);

}  // namespace brigade
