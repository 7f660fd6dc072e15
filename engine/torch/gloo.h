// The Gloo that torch ships, under brigade's waits and errors.
//
// Any thread may call it. A lost connection is a PeerError.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "torch/gloo_connect.h"
#include "transport/network.h"

namespace brigade {

// A ProcessGroupGloo of our own, so its order of operations is apart from the user's. It has no
// timeout (gloo_connect.h), so wait for it only through this class.
class Gloo {
 public:
  // Collective. The members agree on a `token` for the store's keys, unless they have one. With a
  // `parent` it needs no listening socket and no thread for one.
  Gloo(const TorchStore& store, Membership members, const std::string& token = {},
       const Gloo* parent = nullptr);
  ~Gloo();

  // The tags from here on are brigade's own: one to watch the connections, then gloo_network.h's.
  static constexpr int first_own_tag = 0x62726700;
  static constexpr int own_tags = 256;
  // Gloo has a device for each network interface. A message's tag, modulo their number, picks one.
  int devices() const { return connection_.devices; }

  c10d::Backend* operator->() const { return connection_.backend.get(); }
  c10d::Backend& operator*() const { return *connection_.backend; }

  // Follows one of its collectives, whose failure becomes a PeerError.
  std::unique_ptr<Request> follow(c10::intrusive_ptr<c10d::Work> work) const;
  // The same for a send or a receive. Its done() may wait for a moment, since Gloo tells of the end
  // only to a thread that waits.
  std::unique_ptr<Request> follow_message(c10::intrusive_ptr<c10d::Work> work,
                                          std::optional<int> peer) const;
  // The PeerError for what Gloo said, with the diagnosis. `peer` is the one that the call was for.
  PeerError failure(const std::string& cause, std::optional<int> peer = {}) const;
  // Begins a receive from the peer that is never met, and so fails when its connection closes. Call
  // it before the first message: a write to a peer that has closed can lose what that has sent.
  void watch(int peer) const;
  // Throws Gloo's own error if that connection has closed. Never waits.
  void check_connection(int peer) const;
  // Closes the connections. Whatever is under way fails, here and on the peers.
  void hang_up() const;

 private:
  class Following;
  class FollowingMessage;
  class Alarm;
  void leave();
  c10::intrusive_ptr<c10d::Work> sentinel(int peer) const;

  GlooConnection connection_;
  std::string place_;
  std::optional<Membership> members_;  // once all have connected
  mutable std::once_flag explained_;
  mutable std::string explanation_;  // of the first failure, which the others follow from
  std::shared_ptr<std::atomic<int>> unfinished_ = std::make_shared<std::atomic<int>>(0);
  std::unique_ptr<Alarm> alarm_;
  mutable std::mutex mutex_;
  mutable std::map<int, c10::intrusive_ptr<c10d::Work>> sentinels_;  // by peer
};

}  // namespace brigade
