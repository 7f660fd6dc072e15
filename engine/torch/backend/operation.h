// One call of torch.distributed, in the form that the backend launches.
//
// It is a value, made by the caller's thread and then handed to the queue.
#pragma once

#include <functional>

#include "torch/backend/collectives.h"
#include "torch/backend/staging.h"

namespace brigade::backend {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;

struct Operation {
  c10d::OpType type{};
  const char* title = "";  // in torch's profiler: "brigade:all_reduce"
  Tensors inputs{};
  Tensors outputs{};
  Access access = Access::write;
  bool async = true;
  std::chrono::milliseconds timeout = c10d::kUnsetTimeout;
  bool has_own_timeout = false;  // and not its group's

  // Carries out a collective on host tensors, when its turn comes.
  std::function<void(Collectives&, Staging&)> on_host{};
  // In place of `on_host`, for a collective that needs only Gloo and keeps its own deadline.
  std::function<void(c10d::Backend&, std::chrono::milliseconds)> on_gloo{};

  // Where it runs, if it has no tensor to tell.
  at::Device device = at::kCPU;
  int peer = 0;  // of a send or a receive

  const char* name() const { return title + sizeof "brigade:" - 1; }
};

// Starts an operation on NCCL, or a send or a receive of host tensors on Gloo. It is called during
// the launch if at all, so it may refer to the caller's arguments.
using Delegate = std::function<WorkPtr(c10d::Backend&, Staging&)>;

}  // namespace brigade::backend
