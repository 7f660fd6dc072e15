// The C++ half of the PyTorch wrapper. It follows the module's forwards, decides which backward
// averages (arming.h), and makes an AutogradRound for that (round.h).
//
// Any thread may call a reducer, without the GIL: Python does around a forward, and autograd's
// threads do during a backward. One lock keeps them apart. An error in a round goes to the caller
// of backward.
#pragma once

#include <memory>
#include <mutex>
#include <optional>

#include "torch/ddp/arming.h"
#include "torch/ddp/closing.h"
#include "torch/ddp/round.h"

namespace brigade::ddp {

class AutogradReducer final : public Listener,
                              public std::enable_shared_from_this<AutogradReducer> {
 public:
  AutogradReducer(std::unique_ptr<Model> model, Owner owner);

  // These run `function` under the lock.
  template <class Function>
  auto with_replica(const Function& function) {
    const std::lock_guard lock(mutex_);
    return function(replica_);
  }
  template <class Function>
  auto with_participants(const Function& function) {
    const std::lock_guard lock(mutex_);
    return function(participants_);
  }

  // Collective. Makes all that depends on the group's members: the channel, the plan and the
  // participants' state. Overwrites `state` with rank 0's.
  void connect(std::shared_ptr<Group> group, std::vector<NamedTensor> state);
  // Drops all of that, and the buffers' connection, for a group that is about to be made again.
  // It makes no call to a peer. The next connect() goes on with the plan and the count of rounds.
  void disconnect();
  // Collective. From now on the buffers are synchronised.
  void connect_buffers(const TorchStore& store);
  // For a copy of a wrapper: its buffers use the original's connection, with no call to a peer.
  // False if the original has none.
  bool share_buffers(AutogradReducer& original);
  // Buffers::has_run_alone() and Buffers::leave(), which need no lock.
  bool has_run_alone() const {
    return participants_.buffers && participants_.buffers->has_run_alone();
  }
  void leave(const ModuleState& state);

  // Whether the module's parameters are the tracked ones. Always true during a round: a forward
  // there recomputes a checkpoint, with the model that the round opened on.
  bool tracks(const ModuleState& state);
  // For a module that has changed. If the plan no longer fits, the next close makes another.
  void track(const std::vector<ParameterInfo>& parameters, const Options& options);
  // Before a training forward: whether the script has added or resized one of these nn.Parameters,
  // so that the ranks must meet to take rank 0's values. It is false if a forward has created one
  // since the last round. Ranks may run different numbers of forwards, so the close handles that.
  bool has_grown(const std::vector<NamedTensor>& candidates);
  // Collective. A round with no gradients, for a Cause other than a backward.
  void run_empty_round(Cause cause);

  // As a forward starts: Buffers::take() and Buffers::take_together(), unless no buffers are
  // synchronised. The second is skipped while a round is open: the peers are in their backward too,
  // and would not take part.
  void take_buffers(const ModuleState& state, bool wanted, bool trains);
  void take_buffers_together(const ModuleState& state, bool wanted);
  // As a forward that ran with gradients enabled ends.
  //   first_node    Autograd's sequence number from before the forward. Without one, a framework is
  //                 arming the reducer by hand.
  //   synchronizes  False under no_sync().
  //   trains        The module is in training mode.
  //   candidates    The nn.Parameters that the module held, if they were not the tracked ones.
  //                 Either the script has changed the model, or torch.func.functional_call has lent
  //                 it other tensors. Backward tells which, by whether they are still there.
  using Candidates = std::optional<std::vector<NamedTensor>>;
  void add_forward(const std::vector<at::Tensor>& outputs, std::optional<std::uint64_t> first_node,
                   bool synchronizes, bool trains, const Candidates& candidates);

  // follows_no_sync(), rounds() and disarm() do not take the lock.
  bool follows_no_sync() const { return arming_.follows_no_sync(); }
  std::uint64_t rounds() const { return replica_.rounds_completed; }
  // For when the script drops the wrapper. The backward of its last synchronised forward still
  // averages, since that forward's outputs keep the reducer alive. No other backward does.
  void disarm() { arming_.disarm(); }
  // Stops those outputs from keeping the reducer alive.
  void drop_keep_alive();

  // Outside backward: abandons a round that a failed backward has left open, and throws
  // RoundAborted. Only a backward that C++ started can leave one. A round whose backward is known
  // to run on another thread is left alone.
  void close_stale_round();

  // For an optimizer, whose step uses the channel. Throws a UsageError if a round is open.
  std::unique_lock<std::recursive_mutex> lock_for_step();

  // For observe_gpu_calls(): a backward is about to start a collective on a GPU.
  static void before_collective();

  void on_output(const Forward& forward) override;
  void before_accumulation(Identity parameter) override;
  void after_accumulation(Identity parameter, const Arrival& arrival) override;
  bool engaged() const override { return arming_.may_average() || *engagements_ > 0; }
  void flush(bool abandon) override;
  void finish() override;
  std::uint64_t order() const override { return order_; }

 private:
  bool round_is(AutogradRound::State state) const { return round_ && round_->state() == state; }
  void with_buffers(const ModuleState& state,
                    const std::function<void(const Buffers::List&)>& take);
  void attach_hooks(const std::vector<NamedTensor>& candidates);
  Forward describe_synchronized(const Candidates& candidates);
  void resume();
  void follow_model();
  bool may_take_part(const Graph& graph);
  bool has_launched_all();
  std::function<bool()> waits_for_turn_in(const Graph& graph);
  void enter(const Graph& graph);
  void add_graph(const Graph& graph);
  void start_round(Cause cause, std::function<bool()> waits_for_turn);
  void end_round();

  std::recursive_mutex mutex_;  // the owner and a communication hook may call back
  Replica replica_;
  Participants participants_;
  std::uint64_t order_ = 0;   // among the reducers of the process, by their first connect()
  std::string earlier_plan_;  // as it was at disconnect()

  // What the forwards have shown.
  Arming arming_;
  int declined_graph_ = -1;      // the last backward that `arming_` did not admit
  bool any_trainable_ = false;   // a synchronised forward since the last round could train
  bool model_in_doubt_ = false;  // a forward has seen other parameters than the tracked ones
  // The count of rounds at the time when a forward last created a parameter.
  std::optional<std::uint64_t> grew_after_;

  // Counts the round and every KeepAlive. While there is one, a backward may need this reducer.
  using Counter = std::shared_ptr<std::atomic<int>>;
  const Counter engagements_ = std::make_shared<std::atomic<int>>(0);
  // The hooks on the outputs of synchronised forwards share one of these. It may outlive the
  // reducer.
  struct KeepAlive {
    explicit KeepAlive(Counter counter) : engagements(std::move(counter)) { ++*engagements; }
    ~KeepAlive() { --*engagements; }
    const Counter engagements;
    std::shared_ptr<Listener> reducer;  // until the next round has closed
  };
  std::weak_ptr<KeepAlive> keep_alive_;

  std::optional<AutogradRound> round_;
  // Lets before_collective() pass over a reducer without taking its lock.
  std::atomic<bool> minds_collectives_{false};
  std::weak_ptr<PendingClose> pending_close_;  // it expires as the round closes
};

}  // namespace brigade::ddp
