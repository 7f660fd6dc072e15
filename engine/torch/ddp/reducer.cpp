#include "torch/ddp/reducer.h"

#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "torch/ddp/drift.h"
#include "torch/ddp/heap.h"

namespace brigade::ddp {

AutogradReducer::AutogradReducer(std::unique_ptr<Model> model)
    : model_(std::move(model)), process_(getpid()) {}

void AutogradReducer::connect(std::shared_ptr<Group> group, const std::vector<NamedTensor>& state,
                              Overlap::Lookout lookout) {
  // Connecting is collective, so any two reducers connect in the same order on all their ranks.
  static std::atomic<std::uint64_t> connections{0};
  const std::lock_guard lock(mutex_);
  order_ = ++connections;
  channel_ = std::make_shared<Channel>(std::move(group));
  engine_ = model_->plan(channel_);
  broadcast(state, 0);
  if (!channel_->has_gpus()) keep_freed_memory();
  // A communication hook's collectives are torch's own, so it is as safe as under torch's wrapper.
  const auto if_at_risk = [this, lookout = std::move(lookout)] {
    const bool at_risk = channel_->has_gpus() && channel_->members().size() > 1 && !comm_hook_;
    return at_risk ? lookout() : std::nullopt;
  };
  overlap_ = Overlap(if_at_risk, channel_->members().log);
}

void AutogradReducer::broadcast(const std::vector<NamedTensor>& tensors, int root) {
  const std::lock_guard lock(mutex_);
  Facts facts;
  add_facts(facts, "tensor", tensors);
  verify_facts(*channel_, facts);
  broadcast_tensors(*channel_, tensors, root);
}

// A forward inside backward recomputes a checkpoint, with the model that the round opened on.
bool AutogradReducer::tracks(const std::vector<at::Tensor>& parameters) {
  const std::lock_guard lock(mutex_);
  recover();
  return phase_ != Phase::idle || model_->is(parameters);
}

void AutogradReducer::track(std::unique_ptr<Model> model) {
  const std::lock_guard lock(mutex_);
  model_ = std::move(model);
  if (engine_) model_->match(*engine_);
}

void AutogradReducer::set_comm_hook(CommHook hook) {
  const std::lock_guard lock(mutex_);
  comm_hook_ = std::move(hook);
}

void AutogradReducer::observe(const std::shared_ptr<monitor::RoundLog>& log, double eps) {
  const std::lock_guard lock(mutex_);
  if (std::find(logs_.begin(), logs_.end(), log) == logs_.end()) logs_.push_back(log);
  eps_ = eps;
}

void AutogradReducer::unobserve(const std::shared_ptr<monitor::RoundLog>& log) {
  const std::lock_guard lock(mutex_);
  std::erase(logs_, log);
}

void AutogradReducer::arm(const std::vector<at::Tensor>& outputs,
                          std::vector<NamedTensor> buffers) {
  const std::lock_guard lock(mutex_);
  for (const NamedTensor& buffer : buffers) require_plain(buffer);
  buffers_.set(std::move(buffers));
  const auto parameters = model_->parameters();
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    parameters[i].hooks.attach(parameters[i].tensor(), weak_from_this(), i);
  }
  for (const at::Tensor& output : outputs) watch_output(output, weak_from_this(), token_);
  armed_ = true;
}

void AutogradReducer::disarm() {
  const std::lock_guard lock(mutex_);
  recover();
  armed_ = false;
}

// A round that is open outside any backward belongs to one that raised, and whose graph lingers.
void AutogradReducer::recover() {
  if (phase_ == Phase::idle || inside_backward()) return;
  flush(true);
  finish();
}

void AutogradReducer::set_attendance(Attendance attendance) {
  const std::lock_guard lock(mutex_);
  attendance_ = attendance;
}

void AutogradReducer::serve(std::vector<NamedTensor> buffers) {
  const std::lock_guard lock(mutex_);
  buffers_.set(std::move(buffers));
  serving_ = true;
  phase_ = Phase::open;
  start_engine_round();
  flush(false);
  finish();
}

std::vector<std::vector<std::string>> AutogradReducer::buckets() {
  const std::lock_guard lock(mutex_);
  std::vector<std::vector<std::string>> names;
  if (!engine_) return names;
  for (const Bucket& bucket : engine_->layout().buckets()) {
    names.emplace_back();
    for (const Slot& slot : bucket.plan().slots) {
      names.back().push_back(engine_->tensors()[slot.tensor].name);
    }
  }
  return names;
}

std::optional<ReducerPlan> AutogradReducer::plan() {
  const std::lock_guard lock(mutex_);
  return engine_ ? std::optional(engine_->plan()) : std::nullopt;
}

std::string AutogradReducer::transport(const at::Tensor& parameter) {
  const std::lock_guard lock(mutex_);
  return channel_->transport(device_id(parameter.device())).name();
}

void AutogradReducer::open() {
  if (phase_ != Phase::idle) return;
  if (getpid() != process_) {
    throw UsageError(
        "a forked child cannot average gradients, as it is not one of the ranks. Call the "
        "wrapper's .module there.");
  }
  enlist(shared_from_this());
  start_engine_round();
  engine_->open();
  phase_ = Phase::open;
}

void AutogradReducer::start_engine_round() {
  overlap_.open(*engine_);
  LaunchSettings& settings = engine_->settings();
  if (model_->options().average) {
    settings.divisor = attendance_ ? attendance_->divisor : channel_->members().size();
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

void AutogradReducer::on_output(bool accumulates, bool keeps_graph) {
  const std::lock_guard lock(mutex_);
  if (accumulates) {
    open();
  } else if (!keeps_graph) {
    armed_ = false;  // autograd.grad has used that forward up
  }
}

void AutogradReducer::before_accumulation(std::size_t parameter) {
  const std::lock_guard lock(mutex_);
  if (armed_) open();
  if (Tracked& tracked = model_->parameters()[parameter]; tracked.staged()) tracked.divert();
}

void AutogradReducer::after_accumulation(std::size_t parameter) {
  const std::lock_guard lock(mutex_);
  if (phase_ != Phase::open) return;
  Tracked& tracked = model_->parameters()[parameter];
  // Two reducers that share a parameter each take a copy of its whole gradient, at the close.
  if (++tracked.arrivals >= tracked.expected_arrivals && tracked.has_slot && !tracked.staged() &&
      tracked.has_dense_grad() && !tracked.hooks.contested()) {
    hand_over(tracked, false);
  }
  swap_released(&tracked);
}

void AutogradReducer::hand_over(Tracked& parameter, bool shared) {
  Gradient gradient = parameter.stage(shared);
  gradient.release = [this, &parameter] { released_.push_back(&parameter); };
  engine_->ready(parameter.index, std::move(gradient));
}

// Autograd holds a reference to the gradient whose hook is running, so that one waits its turn.
void AutogradReducer::swap_released(const Tracked* except) {
  std::erase_if(released_, [&](Tracked* parameter) {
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
  if (phase_ != Phase::open) return;
  phase_ = Phase::flushed;
  const c10::NoGradGuard no_grad;
  if (!model_->matched()) engine_->note(0, Note::model_changed);
  if (buffers_.changed()) engine_->note(0, Note::buffers_changed);
  if (!abandon) overlap_.flush(*engine_);
  submit(all(), abandon);
  // The next reducer's communicator must not run beside this one.
  if (overlap_.holds()) engine_->fence(current_stream);
}

// Gives the engine all that it does not have yet. If that fails, the round is abandoned.
void AutogradReducer::submit(const Selection& parameters, bool abandon) {
  for (Tracked* parameter : parameters) {
    if (serving_ || parameter->index == Tracked::unknown) continue;
    try {
      if (parameter->staged()) {
        if (auto late = parameter->late_part()) engine_->accumulate(parameter->index, *late);
      } else if (parameter->grad().defined() && parameter->grad().is_sparse()) {
        engine_->note(parameter->index, Note::sparse);
      } else if (parameter->has_slot && parameter->has_dense_grad()) {
        hand_over(*parameter, parameter->hooks.contested());
      } else if (!parameter->has_slot && parameter->wants_slot()) {
        parameter->require_number_type();
        engine_->note(parameter->index, Note::unplanned);
      }
    } catch (const std::exception&) {
      if (!refusal_) refusal_ = std::current_exception();
    }
  }
  abandoned_ = abandon;
  engine_->flush(abandon || refusal_);
}

void AutogradReducer::finish() {
  const std::lock_guard lock(mutex_);
  if (phase_ != Phase::flushed) return;
  const auto reset = c10::make_scope_exit([&] {
    for (Tracked& parameter : model_->parameters()) {
      parameter.forget();
      if (const int arrivals = std::exchange(parameter.arrivals, 0); arrivals > 0 && !abandoned_) {
        parameter.expected_arrivals = arrivals;
      }
    }
    released_.clear();
    attendance_.reset();
    refusal_ = nullptr;
    armed_ = serving_ = false;
    phase_ = Phase::idle;
  });
  const c10::NoGradGuard no_grad;
  close();
}

void AutogradReducer::close() {
  auto quitters = settle(all());
  if (quitters.empty()) overlap_.learn(*engine_);
  const bool buffers_changed = engine_->agreed_of_any(Note::buffers_changed);

  // Parameters that were unfrozen, added or converted get a new plan, and a round of their own.
  if (quitters.empty() && engine_->agreed_of_any(Note::model_changed | Note::unplanned)) {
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
    start_engine_round();
    engine_->postpone_replan();
    submit(pending, false);
    quitters = settle(pending);
  }

  if (refusal_) std::rethrow_exception(refusal_);
  if (abandoned_) return;
  if (!quitters.empty()) throw engine_->aborted_by(quitters);
  if (buffers_changed) buffers_.verify(*channel_);
  buffers_.broadcast(*channel_, attendance_ ? attendance_->root : 0);
  ++rounds_;
  if (check_every_ > 0 && rounds_ % check_every_ == 0) check_for_drift();
}

// A rank that has joined no longer trains, so its weights are meant to fall behind.
void AutogradReducer::check_for_drift() {
  if (attendance_) {
    std::array<std::uint8_t, 1> joined{static_cast<std::uint8_t>(serving_)};
    channel_->agree<std::uint8_t>(joined);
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
  auto quitters = engine_->finish(current_stream);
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
    const bool has = !serving_ && !parameter->staged() && !parameter->has_dense_grad();
    const at::Tensor mean =
        sparse_mean(*channel_, parameter->tensor(), has ? parameter->grad() : at::Tensor(),
                    engine_->settings().divisor);
    if (serving_) continue;
    if (engine_->agreed(parameter->index, Note::used)) {
      deliver(*parameter);  // some rank's gradient is dense, so the mean is
      parameter->grad().variable_data().add_(mean);
    } else {
      parameter->tensor().mutable_grad() = mean;
    }
  }
  if (quitters.empty()) {
    for (const auto& log : logs_) log->add(engine_->statistics());
  }
  engine_->drop_results();
  return quitters;
}

void AutogradReducer::deliver(Tracked& parameter) {
  if (serving_ || !engine_->agreed(parameter.index, Note::used)) return;
  parameter.deliver(engine_->results().place(parameter.index));
}

}  // namespace brigade::ddp
