// What one rank's wrapper keeps from round to round. AutogradReducer owns it and guards it with its
// lock, and each AutogradRound works on it.
#pragma once

#include <unistd.h>

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <unordered_map>

#include "bucket/overlap.h"
#include "monitor/round_log.h"
#include "monitor/timings.h"
#include "optimizer/updater.h"
#include "torch/ddp/autograd.h"
#include "torch/ddp/buffers.h"
#include "torch/ddp/comm_hook.h"
#include "torch/ddp/drift.h"
#include "torch/ddp/model.h"
#include "torch/ddp/walk.h"

namespace brigade::ddp {

class AutogradReducer;

// What is asked of the wrapper in Python. Each call takes the GIL.
struct Owner {
  // Calls AutogradReducer::track(), if the module's parameters are no longer the tracked ones.
  std::function<void()> follow_model;
  // Calls AutogradReducer::connect(), for a copy of a wrapper whose first round is about to start.
  std::function<void(std::shared_ptr<AutogradReducer>)> connect;
  // The module as it is now, if its buffers are to be synchronised.
  std::function<std::optional<ModuleState>()> buffers;
  // Whether the script vouches for it, as the wrapper's option of that name does.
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

struct Replica {
  std::unique_ptr<Model> model;
  const Owner owner;
  const pid_t process = getpid();  // a forked child is no rank
  // They outlive a change of model, which one of them may set off.
  std::unordered_map<Identity, AccumulatorHooks> hooks{};

  // Null until the ranks have met. `buffers` stays so if there are none to synchronise, and a
  // copy has it from the start.
  std::shared_ptr<Channel> channel{};
  std::unique_ptr<BucketReducer> bucket_reducer{};
  std::unique_ptr<monitor::Timings> timings{};
  std::unique_ptr<Buffers> buffers{};
  Overlap overlap{};
  DriftSample drift{};
  std::shared_ptr<void> heap_tuning{};            // see heap.h
  std::unique_ptr<optimizer::Updater> updater{};  // null until brigade.optim has taken a step

  // These change between rounds, on all ranks alike.
  std::optional<CommHook> comm_hook{};
  std::set<std::shared_ptr<monitor::RoundLog>> logs{};  // while there is one, statistics are taken
  double eps = 0;                                       // of those statistics
  at::Tensor eps_factor{};                              // see Readings; it may be undefined
  std::uint64_t check_every = 0;  // rounds between comparisons of the ranks' weights; 0 is never
  std::optional<JoinState> join{};

  std::uint64_t rounds_opened = 0;
  std::atomic<std::uint64_t> rounds_completed{0};  // with no rank failing
  // For an optimizer: a number for the last of those, which grows through all wrappers' rounds, and
  // whether a backward has added to a gradient since without averaging.
  std::uint64_t latest_round = 0;
  bool accumulated_since_round = false;

  // Collective: Buffers::take_together(), on the device of the first bucket.
  bool take_buffers_together(const Buffers::List& own, bool wanted) const {
    const auto buckets = bucket_reducer->planner().layout()->buckets();
    const DeviceId device = buckets.empty() ? DeviceId{} : buckets.front().plan().device;
    return buffers->take_together(*channel, device, own, wanted);
  }
};

}  // namespace brigade::ddp
