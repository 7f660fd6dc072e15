// Runs the engine's rounds from autograd's hooks.
//
// A round opens at the first gradient of a backward that averages, which arming.h decides, or when
// such a backward crosses an output of the wrapper. It closes when that backward ends. Hooks only
// hand gradients over early, so that buckets overlap with backward: whatever `.grad` they have not
// passed on is picked up at the close.
//
// reducer.cpp has the calls from Python and from autograd, and reducer_rounds.cpp the round itself.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <unordered_map>

#include "bucket/overlap.h"
#include "monitor/round_log.h"
#include "torch/ddp/arming.h"
#include "torch/ddp/autograd.h"
#include "torch/ddp/buffers.h"
#include "torch/ddp/comm_hook.h"
#include "torch/ddp/edits.h"
#include "torch/ddp/model.h"
#include "torch/ddp/walk.h"

namespace brigade::ddp {

// What the reducer asks of its owner. Each takes the GIL.
struct Owner {
  // Calls track(), if the module's parameters are no longer the tracked ones.
  std::function<void()> follow_model;
  // The module's buffers, if they are to be synchronised. Otherwise nothing.
  std::function<std::optional<Buffers::List>()> buffers;
  Overlap::ActivityProbe probe;
};

// Thread-safe. Call it without the GIL.
class AutogradReducer final : public Listener,
                              public std::enable_shared_from_this<AutogradReducer> {
 public:
  AutogradReducer(std::unique_ptr<Model> model, Owner owner);

  // Collective. Opens the channel, overwrites `state` with rank 0's, and makes the plan.
  void connect(std::shared_ptr<Group> group, std::vector<NamedTensor> state);
  // Collective. From now on the buffers are synchronised.
  void connect_buffers(const TorchStore& store, const ModuleState& state);
  // Collective, between rounds. The tensors are in the order of their names.
  void broadcast(std::vector<NamedTensor> tensors, int root);

  // Whether the parameters are the tracked ones. In a round they count as such: a forward there
  // recomputes a checkpoint, with the model that the round opened on.
  bool tracks(const ModuleState& state);
  // For a module that has changed. If the plan no longer fits, the next close makes another.
  void track(std::unique_ptr<Model> model);
  // Before a forward of a module that has changed: see renew_accumulator().
  void renew_accumulators();
  // Collective. Does now, before a forward, what the next close would do for a changed model.
  void adopt_model();
  void set_comm_hook(CommHook hook);
  // Between rounds, on all ranks alike. While there is a log, rounds take statistics for it.
  void observe(const std::shared_ptr<monitor::RoundLog>& log, double eps);
  void unobserve(const std::shared_ptr<monitor::RoundLog>& log);
  // Compares the ranks' parameters at the close of every so many rounds. Zero is never.
  void check_replicas_every(std::uint64_t rounds) { check_every_ = rounds; }

  // As a forward starts: the calls of Buffers. They do nothing before connect_buffers().
  void take_fresh_buffers(const ModuleState& state, bool wanted);
  void take_copied_buffers(const ModuleState& state);
  void take_buffers_together(const ModuleState& state, bool wanted);
  Buffers::List owed_buffers(const ModuleState& state);

  // What a forward that recorded gradients has left.
  struct Pass {
    std::vector<at::Tensor> outputs;
    // Autograd's sequence number from before it. Without one, a framework is arming by hand.
    std::optional<std::uint64_t> first_node;
    bool synchronizes = true;
    // If the module did not hold the tracked parameters: the Parameters that it held. Those that
    // are still there when a backward comes are tracked then; torch.func.functional_call's are
    // gone.
    std::optional<std::vector<at::Tensor>> candidates;
  };
  void add_forward(const Pass& pass);
  bool armed() const { return arming_.armed(); }
  // For an owner that is gone. The outputs of a synchronised forward keep the reducer alive until
  // the next round, so that their backward still averages. No other backward does.
  void disarm() { arming_.disarm(); }
  // Now they do not keep it alive either.
  void drop_hold();

  // Under Join: the next round's divisor, and the rank whose values the others take.
  struct JoinState {
    int divisor = 1;
    int root = 0;
  };
  void set_attendance(std::optional<JoinState> join);
  bool has_attendance();
  // Takes part in one round with no gradients, for a rank that has joined.
  void serve();

  // The names in each bucket, in the order of launch.
  std::vector<std::vector<std::string>> buckets();
  // Nothing before connect().
  std::optional<ReducerPlan> plan();
  // The name of what carries a parameter's gradient, after connect().
  std::string transport(const at::Tensor& parameter);
  std::uint64_t rounds() const { return rounds_; }

  void before_accumulation(Identity parameter) override;
  void after_accumulation(Identity parameter, const Arrival& arrival) override;
  void on_output(const Forward& forward) override;
  bool engaged() const override {
    return arming_.may_average() || phase_ != Phase::idle || token_.use_count() > 1;
  }
  void flush(bool abandon) override;
  void finish() override;
  std::uint64_t order() const override { return order_; }

 private:
  enum class Phase : std::uint8_t {
    idle,
    entered,  // backward is in a forward that may lead to no parameter; the peers know nothing yet
    open,
    flushed,
  };
  enum class Cause : std::uint8_t { backward, join, changed_model };
  using Selection = std::vector<Tracked*>;

  void recover();
  void attach(const at::Tensor& parameter);
  Forward describe(const Pass& pass);
  Forward::Kind kind_of(const Forward& forward);
  bool is_target() const;
  bool contested(const Tracked& parameter) const;
  template <class Call>
  void with_buffers(const ModuleState& state, const Call& call);
  void follow_model();
  void enter(const Graph& graph);
  void read(const Graph& graph);

  void open();
  void run_empty_round(Cause cause);
  void start_engine_round();
  void hand_over(Tracked& parameter);
  void swap_released(const Tracked* except);
  void note_state();
  void submit(const Selection& parameters, bool abandon);
  std::vector<int> settle(const Selection& parameters);
  std::vector<int> replan();
  void deliver(Tracked& parameter);
  void close();
  void reset();
  void check_for_drift();
  int source() const { return join_ ? join_->root : 0; }
  Selection all();

  std::recursive_mutex mutex_;  // the owner and a communication hook may call back
  std::unique_ptr<Model> model_;
  const Owner owner_;
  // They outlive a change of model, which one of them may set off.
  std::unordered_map<Identity, AccumulatorHooks> hooks_;
  bool model_in_doubt_ = false;  // a forward has seen other parameters than the tracked ones
  Arming arming_;
  int declined_graph_ = -1;  // the last backward that it did not admit
  std::optional<CommHook> comm_hook_;
  std::vector<std::shared_ptr<monitor::RoundLog>> logs_;
  double eps_ = 0;
  std::shared_ptr<Channel> channel_;
  std::unique_ptr<BucketReducer> engine_;
  std::unique_ptr<Buffers> buffers_;
  Overlap overlap_;
  EditCheck edits_;
  bool warned_of_no_gradient_ = false;
  std::uint64_t order_ = 0;
  pid_t process_;

  // What the hooks on the outputs of synchronised forwards own.
  struct Hold {
    std::shared_ptr<void> token;
    std::shared_ptr<Listener> reducer;  // until the next round has closed
  };
  std::shared_ptr<void> token_ = std::make_shared<char>();
  std::weak_ptr<Hold> hold_;
  std::atomic<Phase> phase_{Phase::idle};
  std::atomic<std::uint64_t> rounds_{0};
  std::uint64_t check_every_ = 0;
  std::optional<JoinState> join_;

  struct Round {
    Cause cause = Cause::backward;
    std::set<int> graphs{};  // that have been read
    bool runs_script = false;
    bool compiled = false;
    bool partly_frozen = false;
    bool may_reach_parameters = false;
    std::vector<Tracked*> released{};  // by the engine, and not yet swapped
    Buffers::List buffers{};           // as backward left them
    bool abandoned = false;
    std::exception_ptr refusal{};  // why this rank could not do its part
  } round_;
};

}  // namespace brigade::ddp
