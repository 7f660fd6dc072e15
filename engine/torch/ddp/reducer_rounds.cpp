// The part of AutogradReducer that runs a round, from its opening to its close.
#include <c10/util/ScopeExit.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "torch/ddp/drift.h"
#include "torch/ddp/heap.h"
#include "torch/ddp/reducer.h"

namespace brigade::ddp {
namespace {

// In these the heap grows to its working size, and bucket sizes may be timed.
constexpr std::uint64_t warm_up_rounds = 8;

}  // namespace

void AutogradReducer::open() {
  if (getpid() != process_) {
    phase_ = Phase::idle;
    throw UsageError(
        "a forked child cannot average gradients, as it is not one of the ranks. Call the "
        "wrapper's .module there.");
  }
  // Under Join, a peer may yet have forwards to run.
  if (const auto own = buffers_ && join_ ? owner_.buffers() : std::nullopt) {
    const Unobserved unobserved;
    while (buffers_->take_together(unwrapped(*own), false)) {
    }
  }
  if (buffers_) buffers_->open();
  start_engine_round();
  engine_->open();
  phase_ = Phase::open;
}

void AutogradReducer::run_empty_round(Cause cause) {
  round_.cause = cause;
  open();
  flush(false);
  finish();
}

void AutogradReducer::start_engine_round() {
  overlap_.open(*engine_);
  LaunchSettings& settings = engine_->settings();
  if (model_->options().average) {
    settings.divisor = join_ ? join_->divisor : channel_->members().size();
  }
  settings.eps = logs_.empty() || comm_hook_ ? std::nullopt : std::optional(eps_);
  if (!comm_hook_) return;
  std::vector<at::Tensor> tensors(engine_->tensors().size());
  for (const Tracked& parameter : model_->parameters()) {
    if (parameter.has_slot) tensors[parameter.index] = parameter.tensor();
  }
  settings.reduce = [this, tensors = std::move(tensors)](Reduction job) {
    const auto buckets = engine_->layout().buckets();
    const Bucket& bucket = buckets[job.bucket];
    std::vector<at::Tensor> parameters;
    for (const Slot& slot : bucket.plan().slots) parameters.push_back(tensors[slot.tensor]);
    // A bucket of a model that has changed is about to be planned anew, and no hook would know it.
    if (!std::all_of(parameters.begin(), parameters.end(), std::mem_fn(&at::Tensor::defined))) {
      return channel_->transport(bucket.plan().device).reduce(std::move(job));
    }
    return comm_hook_->reduce(job, bucket.device(), std::move(parameters), buckets.size());
  };
}

// A gradient that lives in its slot would change under the eyes of a script that runs meanwhile.
// One that the script has seen must stay the gradient, even if a late part is added to it.
void AutogradReducer::hand_over(Tracked& parameter) {
  const bool visible = round_.runs_script && phase_ == Phase::open;
  const bool exposed = visible && (parameter.grad_was_seen() ||
                                   parameter.lies_at(engine_->layout().place(parameter.index)));
  Gradient gradient = parameter.stage(exposed || contested(parameter), visible);
  gradient.release = [this, &parameter] { round_.released.push_back(&parameter); };
  engine_->ready(parameter.index, std::move(gradient));
}

// Autograd holds a reference to the gradient whose hook is running, so that one waits its turn.
void AutogradReducer::swap_released(const Tracked* except) {
  std::erase_if(round_.released, [&](Tracked* parameter) {
    if (parameter != except) parameter->try_swap(engine_->layout().place(parameter->index));
    return parameter != except;
  });
}

AutogradReducer::Selection AutogradReducer::all() {
  Selection selection;
  for (Tracked& parameter : model_->parameters()) selection.push_back(&parameter);
  return selection;
}

void AutogradReducer::flush(bool abandon) {
  const std::lock_guard lock(mutex_);
  // A backward that failed might have gone on to a parameter.
  if (phase_ == Phase::entered && abandon && round_.may_reach_parameters) open();
  if (phase_ != Phase::open) return;
  phase_ = Phase::flushed;
  const Unobserved unobserved;
  if (!abandon) {
    try {
      note_state();
    } catch (const std::exception&) {
      round_.refusal = std::current_exception();
    }
  } else if (buffers_) {
    buffers_->abandon();
  }
  submit(all(), abandon);
  // The next reducer's communicator must not run beside this one.
  if (overlap_.holds()) engine_->fence(current_stream);
}

// Tells the peers what, beside the gradients, the close has to deal with.
void AutogradReducer::note_state() {
  if (!model_->matched()) engine_->note(RoundFlag::model_changed);
  if (model_->has_new()) engine_->note(RoundFlag::new_parameters);
  if (round_.cause == Cause::changed_model) return engine_->note(RoundFlag::in_forward);
  engine_->note(RoundFlag::in_backward);
  overlap_.flush(*engine_);
  edits_.end(model_->parameters());
  if (const auto own = buffers_ ? owner_.buffers() : std::nullopt) {
    round_.buffers = unwrapped(*own);
    buffers_->flush(*engine_, round_.buffers, source());
  }
}

// Gives the engine all that it does not have yet. If that fails, the round is abandoned.
void AutogradReducer::submit(const Selection& parameters, bool abandon) {
  for (Tracked* parameter : parameters) {
    if (round_.cause != Cause::backward || parameter->index == Tracked::unknown) continue;
    try {
      if (parameter->staged()) {
        if (auto late = parameter->late_part()) engine_->accumulate(parameter->index, *late);
      } else if (parameter->grad().defined() && parameter->grad().is_sparse()) {
        parameter->require_averageable();
        engine_->note(parameter->index, Note::sparse);
      } else if (parameter->has_slot && parameter->has_dense_grad()) {
        hand_over(*parameter);
      } else if (!parameter->has_slot && parameter->wants_slot()) {
        parameter->require_averageable();
        engine_->note(parameter->index, Note::unplanned);
      }
    } catch (const std::exception&) {
      if (!round_.refusal) round_.refusal = std::current_exception();
    }
  }
  round_.abandoned = abandon;
  engine_->flush(abandon || round_.refusal);
}

void AutogradReducer::finish() {
  const std::lock_guard lock(mutex_);
  if (phase_ == Phase::idle || phase_ == Phase::open) return;
  const auto end = c10::make_scope_exit([&] { reset(); });
  if (phase_ == Phase::flushed) {
    const Unobserved unobserved;
    return close();
  }
  if (round_.partly_frozen && !std::exchange(warned_of_no_gradient_, true)) {
    channel_->members().log.warning(
        "a backward went through a partly frozen model and reached no trainable parameter, so this "
        "rank did not average. If it was a training step, the ranks are now out of step: add "
        "0 * parameter.sum() to the loss.");
  }
}

void AutogradReducer::reset() {
  if (phase_ == Phase::flushed && round_.cause != Cause::changed_model) {
    for (Tracked& parameter : model_->parameters()) {
      parameter.forget();
      const int arrivals = std::exchange(parameter.arrivals, 0);
      if (arrivals > 0 && !round_.abandoned) parameter.expected_arrivals = arrivals;
    }
    arming_.disarm();
    join_.reset();
    drop_hold();
  }
  edits_.cancel();
  round_ = {};
  phase_ = Phase::idle;
}

void AutogradReducer::close() {
  auto failed_ranks = settle(all());
  if (buffers_) buffers_->end();
  const RoundFlags agreed = engine_->agreed_flags();
  if (failed_ranks.empty() && agreed.has(RoundFlag::in_backward)) overlap_.learn(*engine_);
  if (failed_ranks.empty() &&
      (agreed.has(RoundFlag::model_changed) || engine_->agreed_of_any(Note::unplanned))) {
    failed_ranks = replan();
  }

  if (round_.refusal) std::rethrow_exception(round_.refusal);
  if (round_.abandoned) return;
  if (!failed_ranks.empty()) throw engine_->aborted_by(failed_ranks);
  if (agreed.has(RoundFlag::in_forward) && agreed.has(RoundFlag::in_backward)) {
    throw MismatchError(
        "some ranks began a training forward with new parameters while others ended a backward. "
        "Change the model at the same point on every rank, and in the same train or eval mode.");
  }
  if (agreed.has(RoundFlag::new_parameters)) model_->sync_new(*channel_, source());
  if (agreed.has(RoundFlag::in_forward)) return;
  if (agreed.has(RoundFlag::buffers)) buffers_->close(agreed, round_.buffers, source());
  ++rounds_;
  if (rounds_ > warm_up_rounds) trim_grown_heap();
  if (check_every_ > 0 && rounds_ % check_every_ == 0) check_for_drift();
}

// Parameters that were unfrozen, added or converted get a new plan, and a round of their own.
std::vector<int> AutogradReducer::replan() {
  const bool has_gradients = engine_->agreed_flags().has(RoundFlag::in_backward);
  Selection pending;
  for (Tracked& parameter : model_->parameters()) {
    const bool known = parameter.index != Tracked::unknown;
    parameter.promised = known && engine_->agreed(parameter.index, Note::unplanned);
    if (!known || parameter.promised) pending.push_back(&parameter);
  }
  auto engine = model_->plan(channel_);
  engine->settings() = engine_->settings();
  engine->count_steps_after(rounds_);
  engine_ = std::move(engine);
  if (!has_gradients) return {};
  start_engine_round();
  engine_->postpone_replan();
  submit(pending, false);
  return settle(pending);
}

// A rank that has joined no longer trains, so its weights are meant to fall behind.
void AutogradReducer::check_for_drift() {
  if (join_) {
    std::array<std::uint8_t, 1> joined{static_cast<std::uint8_t>(round_.cause == Cause::join)};
    channel_->allreduce_or<std::uint8_t>(joined);
    if (joined[0] != 0) return;
  }
  std::vector<NamedTensor> parameters;
  for (const Tracked& parameter : model_->parameters()) {
    parameters.push_back({parameter.name(), parameter.tensor()});
  }
  check_replicas(*channel_, std::move(parameters), rounds_);
}

// Waits for the engine's round, and gives each parameter its result.
std::vector<int> AutogradReducer::settle(const Selection& parameters) {
  auto failed_ranks = engine_->finish(current_stream);
  const bool takes_part = round_.cause == Cause::backward;
  Selection sparse;
  for (Tracked* parameter : parameters) {
    const std::size_t index = parameter->index;
    if (index == Tracked::unknown || engine_->agreed(index, Note::unplanned)) continue;
    if (engine_->agreed(index, Note::sparse)) {
      sparse.push_back(parameter);
    } else {
      deliver(*parameter);
    }
  }

  // These communicate, so all ranks take them in one order.
  std::sort(sparse.begin(), sparse.end(), [](auto* a, auto* b) { return a->name() < b->name(); });
  for (Tracked* parameter : sparse) {
    const bool has = takes_part && !parameter->staged() && !parameter->has_dense_grad();
    const at::Tensor mean =
        sparse_mean(*channel_, parameter->tensor(), has ? parameter->grad() : at::Tensor(),
                    engine_->settings().divisor);
    if (!takes_part) continue;
    if (engine_->agreed(parameter->index, Note::used)) {
      deliver(*parameter);  // some rank's gradient is dense, so the mean is
      parameter->grad().variable_data().add_(mean);
    } else {
      parameter->tensor().mutable_grad() = mean;
    }
  }
  if (failed_ranks.empty() && round_.cause != Cause::changed_model) {
    for (const auto& log : logs_) log->add(engine_->statistics());
  }
  engine_->drop_results();
  return failed_ranks;
}

void AutogradReducer::deliver(Tracked& parameter) {
  if (round_.cause != Cause::backward || !engine_->agreed(parameter.index, Note::used)) return;
  parameter.deliver(engine_->results().place(parameter.index));
}

}  // namespace brigade::ddp
