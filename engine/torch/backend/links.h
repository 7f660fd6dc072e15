// A backend's ways to its peers. An operation holds them until it has ended.
//
// Gloo connects as the group is made, since two ranks may use it without the others. The first
// collective of host tensors opens the channel. NCCL connects at the first collective of CUDA
// tensors.
//
// Only the thread whose turn it is in the queue calls run() and connect(). Any may use the rest.
#pragma once

#include <memory>
#include <mutex>

#include "torch/backend/messages.h"
#include "torch/backend/nccl.h"

namespace brigade::backend {

class Links {
 public:
  // Collective. The members wait by the `wait_policy` here. `parent` may be null.
  Links(const Group& group, const WaitPolicy& wait_policy, const TorchStore& store,
        const c10::intrusive_ptr<c10d::Backend::Options>& nccl_options, const Links* parent);

  // Carries out a collective of host tensors.
  void run(const Operation& operation);
  // Opens the channel. Collective. The trace shows a rank that waits here as in that `call`.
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

  // A copy of the group that meets over Gloo. A worker may open the channel while the script opens
  // a wrapper's, so the two cannot share a rendezvous.
  const std::shared_ptr<Group> group_;
  trace::OpLog opening_log_{members, "opening"};
  std::mutex mutex_;  // keeps abort() apart from the opening
  std::unique_ptr<Channel> channel_;
};

}  // namespace brigade::backend
