#include "torch/ddp/round.h"

#include <algorithm>
#include <utility>

#include "torch/ddp/heap.h"
#include "torch/profiler.h"

namespace brigade::ddp {
namespace {

using Launch = Overlap::Decision::Launch;

// In these the heap grows to its working size, and bucket sizes may be timed.
constexpr std::uint64_t warm_up_rounds = 8;

// The bytes that ride with the flags: the drift's sample, and then the timings.
std::span<std::uint8_t> drift_bytes(Flags& flags) {
  return flags.extra().first(sizeof(DriftSample::Words));
}
std::span<std::uint8_t> timing_bytes(Flags& flags) {
  return flags.extra().subspan(sizeof(DriftSample::Words));
}

}  // namespace

void require_rank(const Replica& replica) {
  if (getpid() == replica.process) return;
  throw UsageError(
      "a forked child cannot average gradients, as it is not one of the ranks. Call the "
      "wrapper's .module there.");
}

AutogradRound::AutogradRound(Replica& replica, Cause cause, std::shared_ptr<void> engagement,
                             std::function<bool()> waits_for_turn)
    : replica_(replica),
      cause_(cause),
      engagement_(std::move(engagement)),
      waits_for_turn_(std::move(waits_for_turn)),
      overlap_(decide_overlap()),
      grads_(replica.model->parameters().begin(), replica.model->parameters().end()) {}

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
  require_rank(replica_);
  Buffers* buffers = replica_.buffers.get();
  // Under Join, a peer may yet have forwards to run.
  if (const auto module = buffers && replica_.join ? replica_.owner.buffers() : std::nullopt) {
    const NoModesGuard no_modes;
    while (replica_.take_buffers_together(unwrapped(module->buffers), false)) {
    }
  }
  if (buffers != nullptr) buffers->on_round_open();
  if (is_step()) ++replica_.rounds_opened;
  time(&monitor::Laps::open);
  start_bucket_round(false);
  state_ = State::open;
}

void AutogradRound::start_bucket_round(bool follow_up) {
  RoundConfig config{.hold_gpu_buckets = [this] { return holds_gpu_buckets(); },
                     .follow_up = follow_up,
                     .step = replica_.rounds_opened,
                     .profiler = torch_profiler};
  if (!follow_up) {
    config.extra_flag_bytes = sizeof(DriftSample::Words) +
                              monitor::Timings::bytes_per_rank * replica_.channel->members().size();
  }
  if (replica_.join && replica_.model->options().average) config.divisor = replica_.join->divisor;
  if (replica_.comm_hook) {
    config.reduce = replica_.comm_hook->reducer_for(*replica_.model, *replica_.bucket_reducer);
  } else if (!replica_.logs.empty()) {
    config.eps = replica_.eps;
    if (const at::Tensor& factor = replica_.eps_factor; factor.defined()) {
      // The model may have moved since the monitor last looked.
      const auto is_there = [&](const Parameter& one) { return one.device == factor.device(); };
      if (std::ranges::all_of(replica_.model->parameters(), is_there))
        config.eps_factor = factor.const_data_ptr<float>();
    }
  }
  bucket_round_.emplace(*replica_.bucket_reducer, std::move(config));
}

// By the clock of the model's first GPU, if it has any.
void AutogradRound::time(void (monitor::Laps::*mark)(Device&, Stream)) {
  Device* device = &replica_.channel->host().device();
  for (const Bucket& bucket : replica_.bucket_reducer->planner().layout()->buckets()) {
    if (bucket.plan().device.kind == DeviceId::Kind::host) continue;
    device = &bucket.device();
    break;
  }
  (replica_.timings->laps.*mark)(*device, current_stream(device->id()));
}

// A communication hook's collectives are torch's own, so it is as safe as under torch's wrapper.
Overlap::Decision AutogradRound::decide_overlap() const {
  if (!replica_.channel->has_gpus() || replica_.channel->members().size() == 1) return {};
  return replica_.overlap.decide(replica_.comm_hook ||
                                 replica_.owner.static_graph().value_or(false));
}

bool AutogradRound::minds_collectives() const {
  return overlap_.launch == Launch::while_quiet && state_ != State::flushed;
}

void AutogradRound::make_way(bool averages) {
  if (state_ == State::entered && averages) open();
  if (state_ == State::open) {
    bucket_round_->launch_early();
    bucket_round_->fence(current_stream);  // the collective may be another group's
  }
  overlap_.launch = Launch::at_the_close;
}

bool AutogradRound::holds_gpu_buckets() {
  if (overlap_.launch == Launch::at_the_close) return true;
  if (!overlap_.at_start || !waits_for_turn_ || !waits_for_turn_()) return false;
  replica_.overlap.tell("a model that was wrapped later has yet to send its gradients",
                        "Wrap models in the order of the forward.");
  return true;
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
      parameter.has_dense_grad() && !is_shared(parameter)) {
    hand_over(grad);
  }
  // Swapping now frees memory while backward still needs it. But a script that reads `.grad` before
  // backward ends must find its own rank's there.
  if (runs_user_code_) return;
  std::erase_if(unswapped_, [&](Grad* done) {
    if (done == &grad) return false;  // autograd refers to it while its hook runs
    done->try_swap(replica_.bucket_reducer->slot(done->parameter.index), replica_.rounds_opened);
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
  const std::size_t index = grad.parameter.index;
  const bool visible = runs_user_code_ && state_ == State::open;
  Gradient gradient =
      grad.hand_over(replica_.bucket_reducer->slot(index), visible, is_shared(grad.parameter));
  gradient.release = [this, &grad] { unswapped_.push_back(&grad); };
  bucket_round_->ready(index, std::move(gradient));
}

// The first half of the close: send all that is left.

void AutogradRound::flush(bool abandon) {
  abandoned_ = abandon;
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
  replica_.timings->write(timing_bytes(bucket_round_->flags()));
  try {
    time(&monitor::Laps::flush);
    abandon ? keep_buckets_in_place() : set_round_flags();
  } catch (const std::exception&) {
    local_error_ = std::current_exception();
  }
  submit(all_grads());
}

// A gradient that lives in its slot was handed over as a copy if the script could see it. Its
// bucket would then move to fresh memory, of which a backward that failed may have left none.
void AutogradRound::keep_buckets_in_place() {
  for (const Grad& grad : grads_) {
    const std::size_t index = grad.parameter.index;
    if (grad.handed_over() && grad.lives_in(replica_.bucket_reducer->slot(index)))
      bucket_round_->reduce_in_place(index);
  }
}

// Tells the peers what, beside the gradients, the close has to deal with.
void AutogradRound::set_round_flags() {
  Flags& flags = bucket_round_->flags();
  Model& model = *replica_.model;
  if (!model.matched()) flags.set(RoundFlag::model_changed);
  if (std::ranges::any_of(model.parameters(), &Parameter::is_new))
    flags.set(RoundFlag::new_parameters);
  if (cause_ == Cause::no_gradient) flags.set(RoundFlag::no_gradient);
  if (!is_step()) return flags.set(RoundFlag::no_step);
  flags.set(RoundFlag::in_backward);
  if (std::ranges::any_of(model.parameters(), &Parameter::awaits_verdict))
    flags.set(RoundFlag::late_parameters);
  if (replica_.overlap.saw_collectives(overlap_)) flags.set(RoundFlag::other_collectives);
  if (replica_.buffers) replica_.buffers->set_flags(flags);
  // A rank that has joined no longer trains, so its weights are meant to fall behind.
  if (cause_ == Cause::backward && replica_.channel->members().size() > 1)
    replica_.drift.write(model, *replica_.channel, replica_.rounds_opened, drift_bytes(flags));
}

// Gives the engine all that it does not have yet. If that fails, the round is abandoned.
void AutogradRound::submit(const Grads& grads) {
  for (Grad* grad : grads) {
    Parameter& parameter = grad->parameter;
    if (grad->parts() > 0 && !abandoned_) parameter.expected_parts = grad->parts();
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
  bucket_round_->flush(abandoned_ || local_error_);
}

// The second half: take the results, and do together what the flags ask for.

void AutogradRound::finish() {
  if (state_ != State::flushed) return;
  const trace::Range range("brigade::close", torch_profiler);
  const NoModesGuard no_modes;
  Flags flags = deliver(all_grads());
  if (replica_.buffers) replica_.buffers->on_round_end();
  std::vector<int> failed = flags.failed_ranks();
  if (failed.empty()) {
    replica_.timings->read(timing_bytes(flags));
    cause_ == Cause::backward ? time(&monitor::Laps::close) : replica_.timings->laps.skip();
  } else {
    replica_.timings->laps.abandon();
    if (overlap_.at_start &&
        !replica_.overlap.in_step(*overlap_.at_start, replica_.owner.groups(), *replica_.channel)) {
      end_skipped_collectives(failed);
    }
  }
  const bool is_joint_step = failed.empty() && !flags.has(RoundFlag::no_step);
  const bool has_late = is_joint_step && flags.has(RoundFlag::late_parameters);
  const bool has_changed = has_late || flags.has(RoundFlag::model_changed);
  replica_.drift.read(drift_bytes(flags),
                      is_joint_step && !has_changed && !flags.has(RoundFlag::new_parameters),
                      replica_.channel->members().log);
  if (is_joint_step) replica_.overlap.learn(flags.has(RoundFlag::other_collectives));
  if (failed.empty() && (has_changed || flags.any_tensor_has(GradFlag::unplanned)))
    failed = replan(flags, has_late);
  if (local_error_) std::rethrow_exception(local_error_);
  if (abandoned_) return;  // backward's own error is on its way to the script
  if (!failed.empty()) throw replica_.bucket_reducer->aborted_by(failed);
  require_same_cause(flags);

  if (flags.has(RoundFlag::new_parameters)) replica_.model->sync_new(*replica_.channel, source());
  if (!is_step()) return;
  if (replica_.buffers) replica_.buffers->check(*replica_.channel, flags);
  const std::uint64_t rounds = ++replica_.rounds_completed;
  static std::atomic<std::uint64_t> rounds_of_all{0};
  replica_.latest_round = ++rounds_of_all;
  replica_.accumulated_since_round = false;
  if (rounds > warm_up_rounds) trim_grown_heap();
  if (replica_.check_every > 0 && rounds % replica_.check_every == 0) check_for_drift();
}

// A rank whose backward reached no trainable parameter may have skipped the layers in a training
// step, or may have run one more backward than its peers, for an input's sake. Nothing tells which.
void AutogradRound::require_same_cause(const Flags& flags) const {
  if (!flags.has(RoundFlag::no_step) || !flags.has(RoundFlag::in_backward)) return;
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

// Some GPU waits in a collective that a failed rank never made. If the script went on, that rank's
// next collective would be taken for it.
void AutogradRound::end_skipped_collectives(std::span<const int> failed) {
  const Membership& members = replica_.channel->members();
  const std::string message = cat(
      "backward failed on ", members.describe(failed),
      " and skipped GPU collectives that other ranks have begun, as SyncBatchNorm's. torch's NCCL "
      "groups have been aborted, so the job cannot go on. See the error on that rank.");
  replica_.owner.abort_collectives();
  if (!abandoned_ && !local_error_) throw PeerError(message);
  members.log.error(message);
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

  if (flags.failed_ranks().empty() && is_step()) {
    for (const auto& log : replica_.logs) log->add(result.statistics);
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
// and a follow-up round on that. Returns the ranks that abandoned it.
std::vector<int> AutogradRound::replan(const Flags& flags, bool has_late) {
  const auto needs_slot = [&](const Parameter& parameter) {
    return parameter.index != Parameter::unknown && flags.has(parameter.index, GradFlag::unplanned);
  };
  Grads left = all_grads();
  std::erase_if(left, [&](const Grad* grad) {
    const Parameter& parameter = grad->parameter;
    return parameter.index != Parameter::unknown && parameter.is_averaged() &&
           !needs_slot(parameter);
  });
  if (has_late) replica_.model->judge_late(*replica_.channel);
  replica_.bucket_reducer = replica_.model->plan(replica_.channel, needs_slot);
  if (!flags.has(RoundFlag::in_backward)) return {};
  start_bucket_round(true);
  submit(left);
  return deliver(left).failed_ranks();
}

// A rank that has joined no longer trains, so its weights are meant to fall behind.
void AutogradRound::check_for_drift() {
  std::array<std::uint8_t, 1> joined{static_cast<std::uint8_t>(cause_ == Cause::join)};
  if (replica_.join) replica_.channel->allreduce_or<std::uint8_t>(joined);
  if (joined[0] != 0) return;
  std::vector<NamedTensor> shared;
  for (const Parameter* one : replica_.model->by_name()) shared.push_back({one->name, one->tensor});
  check_replicas(*replica_.channel, std::move(shared), replica_.rounds_completed);
}

Grad& AutogradRound::grad_of(const Parameter& parameter) {
  return grads_[&parameter - replica_.model->parameters().data()];
}

AutogradRound::Grads AutogradRound::all_grads() {
  Grads grads;
  for (Grad& grad : grads_) grads.push_back(&grad);
  return grads;
}

// Two reducers that share a parameter each take a copy of its whole gradient, at the close.
bool AutogradRound::is_shared(const Parameter& parameter) const {
  const auto found = replica_.hooks.find(identity_of(parameter.tensor));
  return found != replica_.hooks.end() && found->second.is_shared();
}

}  // namespace brigade::ddp
