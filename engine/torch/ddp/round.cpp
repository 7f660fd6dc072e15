#include "torch/ddp/round.h"

#include <algorithm>
#include <utility>

#include "torch/profiler.h"

namespace brigade::ddp {

AutogradRound::AutogradRound(Replica& replica, Participants& participants, Cause cause,
                             std::function<bool()> waits_for_turn)
    : replica_(replica),
      participants_(participants),
      cause_(cause),
      grads_(replica.model->parameters().begin(), replica.model->parameters().end()) {
  participants.overlap.on_enter(replica, std::move(waits_for_turn));
}

// During backward.

void AutogradRound::read(const Graph& graph) {
  graphs_.insert(Graph::running_id());
  compiled_ |= graph.is_compiled();
  runs_user_code_ |= graph.runs_user_code();
}

// A backward that reaches no parameter can be a training step in which this rank skipped every
// layer, or a pass through a frozen model for the sake of its inputs. Only the first can be meant
// if nothing is frozen. Otherwise the round waits for a gradient, and flush() decides if none
// comes.
void AutogradRound::on_output(Forward::Kind kind) {
  partly_frozen_ |= kind == Forward::Kind::partial;
  may_reach_parameters_ |= kind != Forward::Kind::frozen;
  if (kind == Forward::Kind::whole) open();
}

void AutogradRound::open() {
  replica_.require_rank();
  RoundConfig config;
  participants_.for_each([&](Participant& participant) {
    participant.on_open(replica_);
    config.extra_flag_bytes += participant.extra_bytes(replica_);
  });
  if (is_step()) ++replica_.rounds_opened;
  start_bucket_round(std::move(config));
  state_ = State::open;
}

void AutogradRound::start_bucket_round(RoundConfig config) {
  config.hold_gpu_buckets = [this] { return participants_.overlap.holds_buckets(); };
  config.step = replica_.rounds_opened;
  config.profiler = torch_profiler;
  if (replica_.join && replica_.model->options().average) config.divisor = replica_.join->divisor;
  if (replica_.comm_hook) {
    config.reduce = replica_.comm_hook->reducer_for(*replica_.model, *replica_.bucket_reducer);
  } else if (!replica_.monitoring.logs.empty()) {
    config.eps = replica_.monitoring.eps;
    if (const at::Tensor& factor = replica_.monitoring.eps_factor; factor.defined()) {
      // The model may have moved since the monitor last looked.
      const auto is_there = [&](const Parameter& one) { return one.device == factor.device(); };
      if (std::ranges::all_of(replica_.model->parameters(), is_there))
        config.eps_factor = factor.const_data_ptr<float>();
    }
  }
  bucket_round_.emplace(*replica_.bucket_reducer, std::move(config));
}

void AutogradRound::before_collective() {
  if (state_ == State::flushed || !participants_.overlap.minds_collectives()) return;
  if (state_ == State::entered && replica_.hooks.any_reached()) open();
  if (state_ == State::open) {
    bucket_round_->launch_early();
    bucket_round_->fence(current_stream);  // the collective may be another group's
  }
  participants_.overlap.hold_until_close();
}

void AutogradRound::before_accumulation(const Parameter& parameter) {
  if (state_ == State::entered) open();
  grad_of(parameter).before_accumulation();
}

void AutogradRound::after_accumulation(const Parameter& parameter, const Arrival& arrival) {
  Grad& grad = grad_of(parameter);
  // A gradient that Python has held may have been seen by the script. The exception is a compiled
  // backward, whose gradients all pass through Python code that torch generated.
  grad.after_accumulation(arrival.gradient,
                          arrival.reached_user_code || (arrival.reached_python && !compiled_));
  if (is_complete(grad) && parameter.has_slot && !grad.handed_over() &&
      parameter.has_dense_grad() && !replica_.hooks.is_shared(parameter.tensor)) {
    hand_over(grad);
  }
  // Swapping now frees memory while backward still needs it. But a script that reads `.grad` before
  // backward ends must find its own rank's there.
  if (runs_user_code_) return;
  std::erase_if(unswapped_, [&](Grad* done) {
    if (done == &grad) return false;  // autograd refers to it while its hook runs
    done->try_swap(slot_of(*done), replica_.rounds_opened);
    return true;
  });
}

// Whether no further part is expected. A communication hook must see a gradient whole, so under one
// a gradient waits for the close unless it is known to come in one part.
bool AutogradRound::is_complete(const Grad& grad) const {
  const int expected = grad.parameter.expected_parts;
  if (replica_.comm_hook && runs_user_code_) return expected == 1;
  return grad.parts() >= expected;
}

void AutogradRound::hand_over(Grad& grad) {
  const bool visible = runs_user_code_ && state_ == State::open;
  const bool shared = replica_.hooks.is_shared(grad.parameter.tensor);
  Gradient gradient = grad.hand_over(slot_of(grad), visible, shared);
  gradient.release = [this, &grad] { unswapped_.push_back(&grad); };
  bucket_round_->ready(grad.parameter.index, std::move(gradient));
}

// The first half of the close: send all that is left.

void AutogradRound::flush(bool abandon) {
  // A backward that failed might have gone on to a parameter, as the peers' will.
  if (state_ == State::entered && abandon && may_reach_parameters_) open();
  // The peers' flags tell whether this was a training step. Under Join they have said that it is.
  if (state_ == State::entered && !abandon && partly_frozen_) {
    if (!replica_.join) cause_ = Cause::no_gradient;
    open();
  }
  if (state_ != State::open) return;
  state_ = State::flushed;
  const trace::Range range("brigade::flush", torch_profiler);
  const NoModesGuard no_modes;
  try {
    abandon ? keep_buckets_in_place() : set_flags(bucket_round_->flags());
  } catch (const std::exception&) {
    local_error_ = std::current_exception();
  }
  submit(all_grads(), abandon);
}

// A gradient that lives in its slot was handed over as a copy if the script could see it. Its
// bucket would then move to fresh memory, of which a backward that failed may have left none.
void AutogradRound::keep_buckets_in_place() {
  for (const Grad& grad : grads_) {
    if (grad.handed_over() && grad.lives_in(slot_of(grad)))
      bucket_round_->reduce_in_place(grad.parameter.index);
  }
}

// Tells the peers what, beside the gradients, the close has to deal with.
void AutogradRound::set_flags(Flags& flags) {
  tell_participants(&Participant::on_flush, flags);
  replica_.model->set_flags(flags);
  flags.set(is_step() ? RoundFlag::training_step : RoundFlag::no_step);
  if (cause_ == Cause::no_gradient) flags.set(RoundFlag::no_gradient);
}

// Gives the engine all that it does not have yet. If that fails, the round is abandoned.
void AutogradRound::submit(const Grads& grads, bool abandon) {
  for (Grad* grad : grads) {
    Parameter& parameter = grad->parameter;
    if (grad->parts() > 0 && !abandon) parameter.expected_parts = grad->parts();
    if (cause_ != Cause::backward || parameter.index == Parameter::unknown ||
        !parameter.is_averaged())
      continue;
    try {
      if (grad->handed_over()) {
        const auto late = grad->late_part();
        if (late && replica_.comm_hook) {
          throw UsageError(
              cat("a part of the gradient of ", parameter.name, " came after the ",
                  "communication hook had reduced its bucket. Use reentrant checkpoints ",
                  "alike in every step, or pass use_reentrant=False."));
        }
        if (late) bucket_round_->accumulate(parameter.index, *late);
      } else if (parameter.grad().defined() && parameter.grad().is_sparse()) {
        parameter.require_averageable();
        bucket_round_->flags().set(parameter.index, GradFlag::sparse);
      } else if (parameter.has_slot && parameter.has_dense_grad()) {
        hand_over(*grad);
      } else if (!parameter.has_slot && parameter.wants_slot()) {
        parameter.require_averageable();
        bucket_round_->flags().set(parameter.index, GradFlag::unplanned);
      }
    } catch (const std::exception&) {
      if (!local_error_) local_error_ = std::current_exception();
    }
  }
  bucket_round_->flush(abandon || local_error_);
}

// The second half: take the results, and do together what the flags ask for.

void AutogradRound::finish() {
  if (state_ != State::flushed) return;
  const trace::Range range("brigade::close", torch_profiler);
  const NoModesGuard no_modes;
  Flags flags = deliver(all_grads());
  tell_participants(&Participant::on_flags, flags);
  std::vector<int> failed = flags.failed_ranks();
  if (failed.empty() && Model::needs_new_plan(flags)) failed = replan(flags);

  if (local_error_) std::rethrow_exception(local_error_);
  // If backward has raised on this rank, its error is on its way to the script.
  if (flags.has_failed(replica_.channel->members().rank)) return;
  if (!failed.empty()) throw replica_.bucket_reducer->aborted_by(failed);
  require_same_cause(flags);

  if (flags.has(RoundFlag::new_parameters))
    replica_.model->sync_new(*replica_.channel, replica_.join ? replica_.join->source : 0);
  if (!is_step()) return;
  tell_participants(&Participant::verify_step, flags);
  count_step();
  tell_participants(&Participant::on_step, flags);
}

void AutogradRound::tell_participants(void (Participant::*step)(const Close&), Flags& flags) {
  std::span<std::uint8_t> rest = flags.extra();
  participants_.for_each([&](Participant& participant) {
    const auto bytes = rest.first(participant.extra_bytes(replica_));
    rest = rest.subspan(bytes.size());
    (participant.*step)({replica_, cause_, flags, bytes});
  });
}

void AutogradRound::count_step() {
  static std::atomic<std::uint64_t> rounds_of_all_wrappers{0};
  ++replica_.rounds_completed;
  replica_.latest_round = ++rounds_of_all_wrappers;
  replica_.accumulated_since_round = false;
}

// A rank whose backward reached no trainable parameter may have skipped the layers in a training
// step, or may have run one more backward than its peers, for an input's sake. Nothing tells which.
void AutogradRound::require_same_cause(const Flags& flags) const {
  if (!flags.has(RoundFlag::no_step) || !flags.has(RoundFlag::training_step)) return;
  if (flags.has(RoundFlag::no_gradient)) {
    throw MismatchError(cat(
        "on ", cause_ == Cause::no_gradient ? "this" : "another",
        " rank a backward through the partly frozen model reached no trainable parameter, while "
        "others have gradients to average. If it was a training step, add 0 * parameter.sum() to "
        "the loss. If it was for an input's gradient, use backward(inputs=...) or autograd.grad."));
  }
  throw MismatchError(
      "some ranks began a training forward with new parameters while others ended a backward. "
      "Change the model at the same point on every rank, and in the same train or eval mode.");
}

// Waits for the engine's round, and gives each parameter its result. Returns all ranks' flags.
Flags AutogradRound::deliver(const Grads& grads) {
  RoundResult result = bucket_round_->finish(current_stream);
  bucket_round_.reset();
  const Flags& flags = result.flags;
  Grads sparse;
  for (Grad* grad : grads) {
    const std::size_t index = grad->parameter.index;
    if (index == Parameter::unknown || flags.has(index, GradFlag::unplanned)) continue;
    if (flags.has(index, GradFlag::sparse)) {
      sparse.push_back(grad);
    } else {
      deliver_dense(*grad, result);
    }
  }
  // These communicate, so all ranks take them in one order.
  std::ranges::sort(sparse, {}, [](const Grad* grad) { return grad->parameter.name; });
  deliver_sparse(sparse, result);

  if (!flags.any_failed() && is_step()) {
    for (const auto& log : replica_.monitoring.logs) log->add(result.statistics);
  }
  return std::move(result.flags);
}

// False if no rank has a dense gradient, or this rank takes none.
bool AutogradRound::deliver_dense(Grad& grad, const RoundResult& result) {
  const std::size_t index = grad.parameter.index;
  if (cause_ != Cause::backward || !result.flags.has(index, GradFlag::used)) return false;
  grad.deliver(result.layout->slot(index), replica_.rounds_opened);
  return true;
}

void AutogradRound::deliver_sparse(const Grads& grads, const RoundResult& result) {
  Channel& channel = *replica_.channel;
  const std::size_t dense_buckets = result.layout->buckets().size();
  for (std::size_t i = 0; i < grads.size(); ++i) {
    const Parameter& parameter = grads[i]->parameter;
    const bool has =
        cause_ == Cause::backward && !grads[i]->handed_over() && !parameter.has_dense_grad();
    const at::Tensor own = has ? parameter.grad() : at::Tensor();
    // Hooks count steps by the last bucket, so only one may be that.
    const at::Tensor mean =
        replica_.comm_hook ? replica_.comm_hook->reduce_sparse(
                                 parameter.tensor, sparse_or_empty(channel, parameter.tensor, own),
                                 dense_buckets + i, dense_buckets == 0 && i + 1 == grads.size())
                           : sparse_mean(channel, parameter.tensor, own, result.divisor);
    if (deliver_dense(*grads[i], result)) {
      parameter.grad().variable_data().add_(mean);  // some rank's gradient is dense, so the mean is
    } else if (cause_ == Cause::backward) {
      parameter.tensor.mutable_grad() = mean;
    }
  }
}

// Parameters that were unfrozen, added or converted had no slot. They get a new BucketReducer,
// and a follow-up round on that. Returns the ranks that abandoned the follow-up.
std::vector<int> AutogradRound::replan(const Flags& flags) {
  const auto needs_slot = [&](const Parameter& parameter) {
    return parameter.index != Parameter::unknown && flags.has(parameter.index, GradFlag::unplanned);
  };
  Grads left = all_grads();
  std::erase_if(left, [&](const Grad* grad) {
    const Parameter& parameter = grad->parameter;
    return parameter.index != Parameter::unknown && parameter.is_averaged() &&
           !needs_slot(parameter);
  });
  if (Model::needs_verdict(flags)) replica_.model->judge_unfrozen(*replica_.channel);
  replica_.bucket_reducer = replica_.model->plan(replica_.channel, needs_slot);
  if (!flags.has(RoundFlag::training_step)) return {};
  start_bucket_round({.follow_up = true});
  submit(left, false);
  return deliver(left).failed_ranks();
}

Grad& AutogradRound::grad_of(const Parameter& parameter) {
  return grads_[&parameter - replica_.model->parameters().data()];
}

AutogradRound::Grads AutogradRound::all_grads() {
  Grads grads;
  for (Grad& grad : grads_) grads.push_back(&grad);
  return grads;
}

SlotRef AutogradRound::slot_of(const Grad& grad) const {
  return replica_.bucket_reducer->slot(grad.parameter.index);
}

}  // namespace brigade::ddp
