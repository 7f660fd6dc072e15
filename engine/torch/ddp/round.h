// One backward that averages. It hands the parameters' gradients to the engine's Round
// (bucket/round.h), and at the close puts the results into their `.grad`.
//
//   entered ─open()→ open ─flush()→ flushed ─finish()→ destroyed
//
// An entered round is one that the peers know nothing of yet, since its backward may reach no
// parameter. Hooks only hand gradients over early, so that buckets overlap with backward: flush()
// picks up every `.grad` that the hooks missed.
//
// AutogradReducer (reducer.h) decides when there is a round, and calls it from autograd's threads
// under the reducer's lock. If backward raises, or a gradient is refused, the round still closes,
// as abandoned. The peers then throw RoundAborted, and the next round is sound. Every rank's
// `.grad` is left with a mean of incomplete gradients, which the script must clear.
#pragma once

#include <exception>
#include <optional>
#include <set>
#include <vector>

#include "bucket/round.h"
#include "torch/ddp/buffers.h"
#include "torch/ddp/drift.h"
#include "torch/ddp/gpu_overlap.h"
#include "torch/ddp/grad.h"
#include "torch/ddp/graph.h"
#include "torch/ddp/heap.h"
#include "torch/ddp/step_timer.h"

namespace brigade::ddp {

// All that takes part in a wrapper's rounds beside the gradients: see participant.h.
struct Participants {
  // Null if there are no buffers to synchronise. A copy of a wrapper has them before it connects.
  std::unique_ptr<Buffers> buffers;
  StepTimer timer;
  HeapTuning heap;
  DriftCheck drift;
  GpuOverlap overlap;

  template <class Visit>
  void for_each(const Visit& visit) {
    if (buffers) visit(*buffers);
    visit(timer);
    visit(heap);
    visit(drift);
    visit(overlap);
  }
};

class AutogradRound {
 public:
  enum class State : std::uint8_t { entered, open, flushed };

  // For `waits_for_turn`, see GpuOverlap::on_enter().
  AutogradRound(Replica& replica, Participants& participants, Cause cause,
                std::function<bool()> waits_for_turn);

  State state() const { return state_; }
  // Whether the ranks have gone through a training step in this round, well or not.
  bool was_step() const { return state_ == State::flushed && is_step(); }

  bool has_launched_all() const { return bucket_round_ && bucket_round_->has_launched_all(); }

  // What autograd has shown. A reentrant checkpoint adds a graph of its own.
  bool has_read(int graph_id) const { return graphs_.contains(graph_id); }
  void read(const Graph& graph);
  void on_output(Forward::Kind kind);
  void before_accumulation(const Parameter& parameter);
  void after_accumulation(const Parameter& parameter, const Arrival& arrival);
  // Backward is about to make a GPU collective of its own. If that could come between this round's
  // launches, the remaining buckets leave first.
  void before_collective();

  void open();
  // The two halves of the close, as in the engine's Round. flush() waits for no peer, unless it has
  // to open the round under Join.
  void flush(bool abandon);
  void finish();

 private:
  using Grads = std::vector<Grad*>;

  bool is_step() const { return cause_ == Cause::backward || cause_ == Cause::join; }
  bool is_complete(const Grad& grad) const;
  Grad& grad_of(const Parameter& parameter);
  Grads all_grads();
  SlotRef slot_of(const Grad& grad) const;
  void start_bucket_round(RoundConfig config);
  void hand_over(Grad& grad);
  void tell_participants(void (Participant::*step)(const Close&), Flags& flags);
  void keep_buckets_in_place();
  void set_flags(Flags& flags);
  void submit(const Grads& grads, bool abandon);
  Flags deliver(const Grads& grads);
  void deliver_sparse(const Grads& grads, const RoundResult& result);
  bool deliver_dense(Grad& grad, const RoundResult& result);
  std::vector<int> replan(const Flags& flags);
  void require_same_cause(const Flags& flags) const;
  void count_step();

  Replica& replica_;
  Participants& participants_;
  Cause cause_;
  State state_ = State::entered;

  // What is known of the backward.
  std::set<int> graphs_;
  bool runs_user_code_ = false;  // see Graph
  bool compiled_ = false;
  bool partly_frozen_ = false;
  bool may_reach_parameters_ = false;

  std::exception_ptr local_error_;  // such as a gradient that cannot be averaged

  std::vector<Grad> grads_;  // one for each of the model's parameters
  Grads unswapped_;          // those that the engine has finished reading, until they are swapped
  // Last, since it reads the gradients and releases them until it is destroyed.
  std::optional<Round> bucket_round_;
};

}  // namespace brigade::ddp
