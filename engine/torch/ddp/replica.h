// One rank's copy of the model, with its connection to the peers: what a wrapper's rounds work on.
// AutogradReducer owns the Replica, and guards it with its lock.
#pragma once

#include <unistd.h>

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <set>

#include "monitor/round_log.h"
#include "optimizer/updater.h"
#include "torch/ddp/autograd.h"
#include "torch/ddp/comm_hook.h"
#include "torch/ddp/model.h"
#include "torch/ddp/walk.h"

namespace brigade::ddp {

class AutogradReducer;

// Calls into the Python wrapper that owns the reducer. Each takes the GIL.
struct Owner {
  // Calls AutogradReducer::track(), if the module's parameters are no longer the tracked ones.
  std::function<void()> follow_model;
  // Calls AutogradReducer::connect(), for a copy of a wrapper whose first round is about to start.
  std::function<void(std::shared_ptr<AutogradReducer>)> connect;
  // The module as it is now, if its buffers are to be synchronised.
  std::function<std::optional<ModuleState>()> buffers;
  // The wrapper's option: the script vouches that all ranks run the same graph at every step.
  std::function<std::optional<bool>()> static_graph;
  // The names of the process groups that this rank belongs to.
  std::function<std::vector<std::string>()> groups;
  // Aborts torch's own NCCL communicators.
  std::function<void()> abort_collectives;
};

// What the ranks have announced under Join, for the next round alone.
struct JoinState {
  int divisor = 1;
  int source = 0;  // the rank whose values the others take
};

// The monitors that want the gradients' statistics. While there is no log, a round takes none.
struct Monitoring {
  std::set<std::shared_ptr<monitor::RoundLog>> logs;
  double eps = 0;
  at::Tensor eps_factor;  // see Readings; it may be undefined
};

struct Replica {
  std::unique_ptr<Model> model;
  const Owner owner;
  const pid_t process = getpid();
  // These outlive a change of model, which one of the hooks may set off.
  AccumulatorHooks hooks{};

  // These depend on the group's members, and are null until AutogradReducer::connect().
  std::shared_ptr<Channel> channel{};
  std::unique_ptr<BucketReducer> bucket_reducer{};
  std::unique_ptr<optimizer::Updater> updater{};  // null until brigade.optim has taken a step

  // These change between rounds, on all ranks alike.
  std::optional<CommHook> comm_hook{};
  std::optional<JoinState> join{};
  Monitoring monitoring{};

  // Only rounds that are training steps count.
  std::uint64_t rounds_opened = 0;
  std::atomic<std::uint64_t> rounds_completed{0};  // with no rank failing
  // For an optimizer: the last completed round's number among the rounds of all wrappers, and
  // whether a backward has added to a gradient since then without averaging.
  std::uint64_t latest_round = 0;
  bool accumulated_since_round = false;

  bool in_forked_child() const { return getpid() != process; }
  // Throws a UsageError in a forked child.
  void require_rank() const {
    if (!in_forked_child()) return;
    throw UsageError(
        "a forked child cannot average gradients, as it is not one of the ranks. Call the "
        "wrapper's .module there.");
  }
  // Of the current plan.
  std::span<Bucket> buckets() const { return bucket_reducer->planner().layout()->buckets(); }
};

}  // namespace brigade::ddp
