// A group's ways to its peers. An operation holds them until it has ended.
//
// Gloo connects as the group is made, since two ranks may use it without the others. The first
// collective of host tensors opens the shared memory and the network. NCCL connects at the first
// collective of CUDA tensors.
//
// Only the thread whose turn it is in the queue calls run() and connect(). Any may use the rest.
#pragma once

#include <memory>
#include <mutex>

#include "torch/backend/messages.h"
#include "torch/backend/nccl.h"
#include "transport/hierarchical/hosts.h"

namespace brigade::backend {

class Links {
 public:
  // Collective. `parent` may be null.
  Links(const Group& group, const TorchStore& store,
        const c10::intrusive_ptr<c10d::Backend::Options>& nccl_options, const Links* parent);

  // Carries out a collective of host tensors.
  void run(const Operation& operation);
  // Opens what those need. Collective. The trace shows a rank that waits here as in that `call`.
  void connect(const trace::Call& call, std::chrono::milliseconds timeout);
  void abort(const std::exception_ptr& error);

  const Membership members;
  const std::unique_ptr<Nccl> nccl;  // null without a GPU
  const std::shared_ptr<const Gloo> gloo;
  Fault fault;
  trace::OpLog gloo_log{members, "gloo"};
  trace::OpLog nccl_log{members, "torch's nccl"};
  const std::shared_ptr<Messages> gloo_messages = std::make_shared<Messages>(members, "gloo", gloo);
  const std::shared_ptr<Messages> nccl_messages =
      std::make_shared<Messages>(members, "torch's nccl");

 private:
  void open(std::chrono::milliseconds timeout);

  Group group_;
  trace::OpLog opening_log_{members, "opening"};
  std::mutex mutex_;                            // keeps abort() apart from the opening
  std::unique_ptr<shm::Node> node_;             // once open, if all ranks share memory
  std::unique_ptr<hierarchical::Hosts> hosts_;  // once open, if they do not
  std::optional<OpTracker> ops_;                // of hosts_
};

}  // namespace brigade::backend
