// The Gloo that torch ships, under brigade's waits and errors.
//
// Any thread may call it. A lost connection is a PeerError.
#pragma once

#include <atomic>
#include <memory>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "torch/gloo_connect.h"
#include "transport/network.h"

namespace brigade {

// A ProcessGroupGloo of our own, so its order of operations is apart from the user's. It has no
// timeout (gloo_connect.h), so wait for it only through this class.
class Gloo {
 public:
  // Collective.
  Gloo(const TorchStore& store, Membership members);
  ~Gloo();

  c10d::Backend* operator->() const { return connection_.backend.get(); }
  c10d::Backend& operator*() const { return *connection_.backend; }

  // Follows one of its collectives, whose failure becomes a PeerError.
  std::unique_ptr<Request> follow(c10::intrusive_ptr<c10d::Work> work) const;
  // The same for a send or a receive. Its done() may wait for a moment, since Gloo tells of the end
  // only to a thread that waits.
  std::unique_ptr<Request> follow_message(c10::intrusive_ptr<c10d::Work> work) const;
  // The PeerError for what Gloo said, with the diagnosis.
  PeerError failure(const std::string& cause) const;
  // Closes the connections. Whatever is under way fails, here and on the peers.
  void hang_up() const;

 private:
  class Following;
  class FollowingMessage;
  class Alarm;
  void leave();

  GlooConnection connection_;
  std::string place_;
  WaitPolicy wait_policy_;
  std::shared_ptr<std::atomic<int>> unfinished_ = std::make_shared<std::atomic<int>>(0);
  std::unique_ptr<Alarm> alarm_;
};

// Collective.
std::unique_ptr<Network> open_gloo_network(const TorchStore& store, const Membership& members);

}  // namespace brigade
