// The Gloo that torch ships, under brigade's waits and errors.
#pragma once

#include <atomic>
#include <memory>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "torch/store.h"
#include "transport/network.h"

namespace brigade {

// A ProcessGroupGloo of our own, so its order of operations is apart from the user's.
class Gloo {
 public:
  // Collective.
  Gloo(const TorchStore& store, const Membership& members);
  ~Gloo();

  c10d::Backend* operator->() const { return backend_.get(); }
  c10d::Backend& operator*() const { return *backend_; }
  // 'rank 3 of group "world"'.
  const std::string& place() const { return place_; }

  // Follows one of its collectives, whose failure becomes a TimeoutError or a PeerError.
  std::unique_ptr<Request> follow(c10::intrusive_ptr<c10d::Work> work) const;

 private:
  class Following;

  c10::intrusive_ptr<c10d::Backend> backend_;
  std::string place_;
  Patience patience_;
  std::shared_ptr<std::atomic<int>> unfinished_ = std::make_shared<std::atomic<int>>(0);
};

// The TimeoutError or PeerError for what Gloo said.
std::exception_ptr gloo_failure(const std::string& place, const std::string& cause);

// Collective.
std::unique_ptr<Network> open_gloo_network(const TorchStore& store, const Membership& members);

}  // namespace brigade
