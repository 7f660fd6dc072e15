// One backward that averages. It hands the parameters' gradients to the engine's Round
// (bucket/round.h), and at the close puts the results into their `.grad`.
//
//   entered ─open()→ open ─flush()→ flushed ─finish()→ destroyed
//
// An entered round is one that the peers know nothing of yet, since its backward may reach no
// parameter. Hooks only hand gradients over early, so that buckets overlap with backward: flush()
// picks up every `.grad` that they missed.
//
// AutogradReducer (reducer.h) decides when there is one, and calls it from autograd's threads under
// its lock. If backward raises, or a gradient is refused, the round still closes, as abandoned. The
// peers then throw RoundAborted, and the next round is sound. Every rank's `.grad` is left with a
// mean of incomplete gradients, which the script must clear.
#pragma once

#include <exception>
#include <optional>
#include <set>
#include <vector>

#include "bucket/round.h"
#include "torch/ddp/grad.h"
#include "torch/ddp/graph.h"
#include "torch/ddp/replica.h"

namespace brigade::ddp {

// Throws a UsageError in a forked child.
void require_rank(const Replica& replica);

class AutogradRound {
 public:
  enum class State : std::uint8_t { entered, open, flushed };
  // Only the first has gradients.
  enum class Cause : std::uint8_t {
    backward,
    no_gradient,    // a backward through a partly frozen model has reached nothing that trains
    join,           // this rank has run out of inputs, and shadows its peers' round
    changed_model,  // a forward has found new parameters, which need a plan and rank 0's values
  };

  // It holds `engagement` for as long as it lives: see AutogradReducer::engaged().
  // `waits_for_turn` says whether another reducer's GPU buckets have yet to go first.
  AutogradRound(Replica& replica, Cause cause, std::shared_ptr<void> engagement,
                std::function<bool()> waits_for_turn = {});

  State state() const { return state_; }
  // Whether the ranks have gone through a training step in it, well or not.
  bool was_step() const { return state_ == State::flushed && is_step(); }

  bool has_launched_all() const { return bucket_round_ && bucket_round_->has_launched_all(); }

  // What autograd has shown. A reentrant checkpoint adds a graph of its own.
  bool has_read(int graph_id) const { return graphs_.contains(graph_id); }
  void read(const Graph& graph);
  void on_output(Forward::Kind kind);
  void before_accumulation(const Parameter& parameter);
  void after_accumulation(const Parameter& parameter, const Arrival& arrival);

  // Whether a collective of the backward's own would come among launches of this round's.
  bool minds_collectives() const;
  // Before such a collective. `averages` says whether the round is sure to open.
  void make_way(bool averages);

  void open();
  // The two halves of the close, as in the engine's Round. The first waits for no peer, unless it
  // has to open the round under Join.
  void flush(bool abandon);
  void finish();

 private:
  using Grads = std::vector<Grad*>;

  bool is_step() const { return cause_ == Cause::backward || cause_ == Cause::join; }
  bool is_complete(const Grad& grad) const;
  Grad& grad_of(const Parameter& parameter);
  Grads all_grads();
  bool is_shared(const Parameter& parameter) const;
  void start_bucket_round(bool follow_up);
  void time(void (monitor::Laps::*mark)(Device&, Stream));
  Overlap::Decision decide_overlap() const;
  bool holds_gpu_buckets();
  void hand_over(Grad& grad);
  void keep_buckets_in_place();
  void set_round_flags();
  void submit(const Grads& grads);
  Flags deliver(const Grads& grads);
  void deliver_sparse(const Grads& grads, const RoundResult& result);
  bool deliver_dense(Grad& grad, const RoundResult& result);
  void require_same_cause(const Flags& flags) const;
  std::vector<int> replan(const Flags& flags, bool has_late);
  void check_for_drift();
  void end_skipped_collectives(std::span<const int> failed);
  int source() const { return replica_.join ? replica_.join->source : 0; }

  Replica& replica_;
  Cause cause_;
  const std::shared_ptr<void> engagement_;
  const std::function<bool()> waits_for_turn_;
  Overlap::Decision overlap_;
  State state_ = State::entered;

  // What is known of the backward.
  std::set<int> graphs_;
  bool runs_user_code_ = false;  // see Graph
  bool compiled_ = false;
  bool partly_frozen_ = false;
  bool may_reach_parameters_ = false;

  bool abandoned_ = false;          // backward raised
  std::exception_ptr local_error_;  // such as a gradient that cannot be averaged

  std::vector<Grad> grads_;  // one for each of the model's parameters
  Grads unswapped_;          // of those that the engine has finished reading
  // Last, since it reads the gradients and releases them until it is destroyed.
  std::optional<Round> bucket_round_;
};

}  // namespace brigade::ddp
