// Collectives on host memory between any hosts: what brigade asks of MPI or of Gloo.
//
// If a peer is lost, a request's done() throws a PeerError.
#pragma once

#include <brigade/types.h>

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "core/rendezvous.h"
#include "core/wait.h"

namespace brigade {

// An operation under way. If it is dropped unfinished, its memory must never be reused.
class Request {
 public:
  virtual ~Request() = default;
  // Drives the operation, and says whether it has finished. Never waits.
  virtual bool done() = 0;
  // Sleeps until the operation ends, for `limit` at most. Returns false at once if the operation
  // moves only while done() is called.
  virtual bool sleep(Clock::duration /*limit*/) { return false; }
  // The ranks that have not been heard from, if the library can tell.
  virtual std::vector<int> missing() { return {}; }
  // The wait for it has timed out, and the peers should not go on waiting for this rank.
  virtual void give_up() {}
};

// One ordered conversation, driven by one thread at a time. No call waits, any size works, and
// several requests may be under way if all ranks start them in the same order.
class Network {
 public:
  virtual ~Network() = default;
  virtual const char* name() const = 0;

  virtual bool can_sum(DType type) const = 0;
  virtual std::unique_ptr<Request> sum(void* data, std::size_t count, DType type) = 0;
  // Block r of `send` goes to rank r, and block r of `receive` comes from it.
  virtual std::unique_ptr<Request> all_to_all(const void* send, void* receive,
                                              std::size_t block_bytes) = 0;
  // In place: block r of `blocks` comes from rank r.
  virtual std::unique_ptr<Request> all_gather(void* blocks, std::size_t block_bytes) = 0;
  virtual std::unique_ptr<Request> broadcast(void* data, std::size_t bytes, int root) = 0;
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
