#include "torch/ddp/reducer.h"

#include <unistd.h>

#include <algorithm>
#include <unordered_set>
#include <utility>

#include "torch/ddp/heap.h"

namespace brigade::ddp {

AutogradReducer::AutogradReducer(std::unique_ptr<Model> model, Owner owner)
    : model_(std::move(model)),
      owner_(std::move(owner)),
      arming_(!model_->options().average),
      process_(getpid()) {}

void AutogradReducer::connect(std::shared_ptr<Group> group, std::vector<NamedTensor> state) {
  // Connecting is collective, so any two reducers connect in the same order on all their ranks.
  static std::atomic<std::uint64_t> connections{0};
  const std::lock_guard lock(mutex_);
  order_ = ++connections;
  channel_ = std::make_shared<Channel>(std::move(group));
  engine_ = model_->plan(channel_);
  broadcast(std::move(state), 0);
  // A forward can attach hooks only to what is trainable then, and it arms the reducer all the
  // same.
  for (const Tracked& parameter : model_->parameters()) attach(parameter.tensor());
  std::size_t bytes = 0;
  for (const Bucket& bucket : engine_->layout().buckets()) bytes += bucket.plan().shape().bytes();
  if (!channel_->has_gpus()) keep_freed_memory(bytes);
  // A communication hook's collectives are torch's own, so it is as safe as under torch's wrapper.
  const auto if_at_risk = [this] {
    const bool at_risk = channel_->has_gpus() && channel_->members().size() > 1 && !comm_hook_;
    return at_risk ? owner_.probe() : std::nullopt;
  };
  overlap_ = Overlap(if_at_risk, channel_->members().log);
  if (channel_->members().size() > 1) edits_ = EditCheck(channel_->members().log);
}

void AutogradReducer::connect_buffers(const TorchStore& store, const ModuleState& state) {
  const std::lock_guard lock(mutex_);
  if (channel_->members().size() == 1) return;
  const auto buckets = engine_->layout().buckets();
  const DeviceId device = buckets.empty() ? DeviceId{} : buckets.front().plan().device;
  const Unobserved unobserved;
  buffers_ = std::make_unique<Buffers>(channel_, store, device, unwrapped(state.buffers));
}

void AutogradReducer::broadcast(std::vector<NamedTensor> tensors, int root) {
  const std::lock_guard lock(mutex_);
  sync_tensors(*channel_, std::move(tensors), root);
}

bool AutogradReducer::tracks(const ModuleState& state) {
  const std::lock_guard lock(mutex_);
  recover();
  return phase_ != Phase::idle || model_->is(state.parameters);
}

void AutogradReducer::track(std::unique_ptr<Model> model) {
  const std::lock_guard lock(mutex_);
  model->follow(*model_);
  model_ = std::move(model);
  if (engine_) model_->match(*engine_);
}

void AutogradReducer::renew_accumulators() {
  const std::lock_guard lock(mutex_);
  for (const Tracked& parameter : model_->parameters()) renew_accumulator(parameter.tensor());
}

void AutogradReducer::adopt_model() {
  const std::lock_guard lock(mutex_);
  if (inside_backward() || getpid() != process_) return;
  run_empty_round(Cause::changed_model);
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

// A forked child is no rank, and has no mailbox.
template <class Call>
void AutogradReducer::with_buffers(const ModuleState& state, const Call& call) {
  const std::lock_guard lock(mutex_);
  if (!buffers_ || getpid() != process_) return;
  recover();
  // A tensor that torch.func is transforming has no values of its own to send or overwrite.
  const auto is_transformed = [](const NamedTensor& buffer) {
    return buffer.tensor.key_set().has_any(c10::functorch_transforms_ks);
  };
  if (std::ranges::any_of(state.buffers, is_transformed)) return;
  const Unobserved unobserved;
  call(*buffers_, unwrapped(state.buffers));
}

void AutogradReducer::take_fresh_buffers(const ModuleState& state, bool wanted) {
  with_buffers(state, [&](Buffers& all, const auto& own) { all.take_fresh(own, wanted); });
}

void AutogradReducer::take_copied_buffers(const ModuleState& state) {
  with_buffers(state, [&](Buffers& all, const auto& own) { all.take_copy(own); });
}

Buffers::List AutogradReducer::owed_buffers(const ModuleState& state) {
  Buffers::List owed;
  with_buffers(state, [&](Buffers& all, const auto& own) { owed = all.owed(own); });
  return owed;
}

// Inside backward the peers are past the point where they would answer.
void AutogradReducer::take_buffers_together(const ModuleState& state, bool wanted) {
  if (phase_ != Phase::open) {
    with_buffers(state, [&](Buffers& all, const auto& own) { all.take_together(own, wanted); });
  }
}

void AutogradReducer::add_forward(const Pass& pass) {
  const std::lock_guard lock(mutex_);
  recover();
  if (pass.first_node) {
    arming_.add_forward(*pass.first_node, pass.synchronizes);
  } else {
    arming_.arm_by_hand();
  }
  if (!arming_.armed()) return;

  if (phase_ == Phase::idle) model_in_doubt_ = pass.candidates.has_value();
  std::unordered_set<Identity> candidates;
  for (const at::Tensor& candidate : pass.candidates.value_or(std::vector<at::Tensor>{})) {
    candidates.insert(identity_of(candidate));
    attach(candidate);
  }
  for (const Tracked& parameter : model_->parameters()) attach(parameter.tensor());
  if (!inside_backward()) {
    std::erase_if(hooks_, [&](const auto& entry) {
      return model_->find(entry.first) == nullptr && !candidates.contains(entry.first);
    });
  }
  const Forward forward = describe(pass);
  std::shared_ptr<Hold> hold;
  if (pass.synchronizes) {
    if (!(hold = hold_.lock())) hold_ = hold = std::make_shared<Hold>(Hold{token_, nullptr});
    hold->reducer = shared_from_this();
  }
  for (const at::Tensor& output : pass.outputs)
    watch_output(output, forward, weak_from_this(), hold);
}

void AutogradReducer::drop_hold() {
  const std::lock_guard lock(mutex_);
  if (const auto hold = std::exchange(hold_, {}).lock()) hold->reducer.reset();
}

void AutogradReducer::attach(const at::Tensor& parameter) {
  if (parameter.requires_grad()) hooks_[identity_of(parameter)].attach(parameter, weak_from_this());
}

Forward AutogradReducer::describe(const Pass& pass) {
  using enum Forward::Kind;
  if (!pass.synchronizes) return {unsynchronized};
  bool any_trains = false;
  bool any_frozen = false;
  const auto look_at = [&](const at::Tensor& tensor) {
    any_trains |= tensor.requires_grad();
    any_frozen |= !tensor.requires_grad() && (tensor.is_floating_point() || tensor.is_complex());
  };
  std::shared_ptr<std::vector<Identity>> candidates;
  if (pass.candidates) {
    candidates = std::make_shared<std::vector<Identity>>();
    for (const at::Tensor& candidate : *pass.candidates) {
      look_at(candidate);
      candidates->push_back(identity_of(candidate));
    }
  } else {
    for (const Tracked& parameter : model_->parameters()) look_at(parameter.tensor());
  }
  if (!any_trains) return {frozen, candidates};
  return {any_frozen ? partial : whole, candidates};
}

Forward::Kind AutogradReducer::kind_of(const Forward& forward) {
  const auto identity = [](const Tracked& parameter) { return identity_of(parameter.tensor()); };
  const bool own = !forward.candidates ||
                   std::ranges::equal(*forward.candidates, model_->parameters(), {}, {}, identity);
  return own ? forward.kind : Forward::Kind::borrowed;
}

// A round that is open outside any backward belongs to one that raised, and whose graph lingers.
void AutogradReducer::recover() {
  if (phase_ == Phase::idle || inside_backward()) return;
  flush(true);
  finish();
}

void AutogradReducer::set_attendance(std::optional<JoinState> join) {
  const std::lock_guard lock(mutex_);
  recover();
  join_ = join;
}

bool AutogradReducer::has_attendance() {
  const std::lock_guard lock(mutex_);
  recover();
  return join_.has_value();
}

void AutogradReducer::serve() {
  const std::lock_guard lock(mutex_);
  run_empty_round(Cause::join);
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

bool AutogradReducer::is_target() const {
  return std::ranges::any_of(hooks_, [](const auto& entry) { return entry.second.is_target(); });
}

// Two reducers that share a parameter each take a copy of its whole gradient, at the close.
bool AutogradReducer::contested(const Tracked& parameter) const {
  const auto found = hooks_.find(identity_of(parameter.tensor()));
  return found != hooks_.end() && found->second.contested();
}

void AutogradReducer::follow_model() {
  if (std::exchange(model_in_doubt_, false)) owner_.follow_model();
}

// A backward that reaches no parameter can be a training step in which this rank skipped every
// layer, or a pass through a frozen model for the sake of its inputs. Only the first can be meant
// if nothing is frozen. Otherwise the round waits for a gradient, as stock DDP's does.
void AutogradReducer::on_output(const Forward& forward) {
  using enum Forward::Kind;
  const std::lock_guard lock(mutex_);
  if (phase_ >= Phase::open || !is_target()) return;
  if (forward.kind == unsynchronized) {
    if (phase_ == Phase::idle && arming_.armed()) arming_.admits(Graph());
    return;
  }
  if (phase_ == Phase::idle) enter(Graph());
  const Forward::Kind kind = kind_of(forward);
  round_.partly_frozen |= kind == partial;
  round_.may_reach_parameters |= kind != frozen;
  if (kind == whole) open();
}

void AutogradReducer::before_accumulation(Identity parameter) {
  const std::lock_guard lock(mutex_);
  const int graph_id = Graph::running_id();
  if (phase_ == Phase::idle) {
    if (!arming_.may_average() || declined_graph_ == graph_id) return;
    follow_model();
    if (model_->find(parameter) == nullptr) return;
    const Graph graph;
    if (!arming_.admits(graph)) {
      declined_graph_ = graph_id;
      return;
    }
    enter(graph);
  }
  Tracked* tracked = model_->find(parameter);
  if (tracked == nullptr || phase_ == Phase::flushed) return;
  if (!round_.graphs.contains(graph_id)) read(Graph());
  if (phase_ == Phase::entered) open();
  tracked->before_accumulation();
}

void AutogradReducer::after_accumulation(Identity parameter, const Arrival& arrival) {
  const std::lock_guard lock(mutex_);
  Tracked* tracked = model_->find(parameter);
  if (phase_ != Phase::open || tracked == nullptr) return;
  // All that a compiled backward makes passes through Python, but through torch's own.
  tracked->after_accumulation(
      arrival.gradient, arrival.reached_script || (arrival.reached_python && !round_.compiled));
  if (++tracked->arrivals >= tracked->expected_arrivals && tracked->has_slot &&
      !tracked->staged() && tracked->has_dense_grad() && !contested(*tracked)) {
    hand_over(*tracked);
  }
  // A script that reads `.grad` before backward ends must find its own rank's there.
  if (!round_.runs_script) swap_released(tracked);
}

void AutogradReducer::enter(const Graph& graph) {
  follow_model();
  enlist(shared_from_this());
  phase_ = Phase::entered;
  read(graph);
}

void AutogradReducer::read(const Graph& graph) {
  round_.graphs.insert(Graph::running_id());
  arming_.spend(graph);
  round_.compiled |= graph.is_compiled();
  if (graph.runs_script() && !std::exchange(round_.runs_script, true)) {
    const Unobserved unobserved;
    edits_.begin(model_->parameters());
  }
}

}  // namespace brigade::ddp
