#include "torch/ddp/reducer.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <map>
#include <unordered_set>
#include <utility>

#include "core/caller.h"
#include "torch/ddp/gpu_calls.h"
#include "torch/gil.h"
#include "torch/profiler.h"

namespace brigade::ddp {

namespace {

using State = AutogradRound::State;

// All reducers of the process, in the order in which they connected. That is collective, so any two
// are in the same order on all their ranks.
struct Connected {
  std::mutex mutex;
  std::uint64_t count = 0;
  std::map<std::uint64_t, std::weak_ptr<AutogradReducer>> reducers;
} connected;

// In the order of the close: the last to connect comes first.
std::vector<std::weak_ptr<AutogradReducer>> connected_after(std::uint64_t order) {
  const std::lock_guard lock(connected.mutex);
  std::vector<std::weak_ptr<AutogradReducer>> reducers;
  for (const auto& [theirs, reducer] : connected.reducers) {
    if (theirs > order) reducers.insert(reducers.begin(), reducer);
  }
  return reducers;
}

}  // namespace

AutogradReducer::AutogradReducer(std::unique_ptr<Model> model, Owner owner)
    : replica_{std::move(model), std::move(owner)}, arming_(!replica_.model->options().average) {}

void AutogradReducer::connect(std::shared_ptr<Group> group, std::vector<NamedTensor> state) {
  const std::lock_guard lock(mutex_);
  if (order_ == 0) {
    const std::lock_guard listing(connected.mutex);
    std::erase_if(connected.reducers, [](const auto& entry) { return entry.second.expired(); });
    connected.reducers[order_ = ++connected.count] = weak_from_this();
  }
  const bool regrouped = group->generation->number > 0;
  replica_.channel = std::make_shared<Channel>(std::move(group));
  replica_.bucket_reducer = replica_.model->plan(replica_.channel);
  if (regrouped) resume();
  replica_.bucket_reducer->reserve();
  sync_tensors(*replica_.channel, std::move(state), 0);
  participants_.for_each([&](Participant& participant) { participant.on_connect(replica_); });
  // A forward can attach hooks only to what is trainable then, and arms the reducer all the same.
  attach_hooks({});
}

void AutogradReducer::disconnect() {
  const std::lock_guard lock(mutex_);
  try {
    close_stale_round();
  } catch (const Error& error) {
    replica_.channel->members().log.info("before regrouping: ", error.what());
  }
  if (round_) throw UsageError("a group cannot be made again during a backward.");
  if (replica_.bucket_reducer) earlier_plan_ = replica_.bucket_reducer->planner().settled();
  participants_.for_each([](Participant& participant) { participant.on_disconnect(); });
  participants_.buffers.reset();
  replica_.join.reset();
  replica_.updater.reset();
  replica_.bucket_reducer.reset();
  replica_.channel.reset();
}

// A failure may have stopped the ranks in different rounds, so they settle on the furthest.
void AutogradReducer::resume() {
  Channel& channel = *replica_.channel;
  const std::array counts{cat(replica_.rounds_opened), cat(replica_.rounds_completed.load())};
  for (const std::string& text : channel.all_gather(join_fields(counts))) {
    const auto theirs = split_fields(text);
    replica_.rounds_opened =
        std::max<std::uint64_t>(replica_.rounds_opened, std::stoull(theirs[0]));
    replica_.rounds_completed = std::max<std::uint64_t>(rounds(), std::stoull(theirs[1]));
  }
  replica_.bucket_reducer->planner().resume(channel.broadcast(std::move(earlier_plan_), 0));
}

void AutogradReducer::connect_buffers(const TorchStore& store) {
  const std::lock_guard lock(mutex_);
  const Membership& members = replica_.channel->members();
  if (members.size() == 1) return;
  observe_gpu_calls(&before_collective);
  participants_.buffers =
      std::make_unique<Buffers>(store, members, replica_.owner.buffers, replica_.owner.groups);
}

bool AutogradReducer::share_buffers(AutogradReducer& original) {
  if (original.replica_.in_forked_child()) return false;
  const std::scoped_lock lock(mutex_, original.mutex_);
  if (const auto& theirs = original.participants_.buffers)
    participants_.buffers = std::make_unique<Buffers>(*theirs, replica_.owner.buffers);
  return participants_.buffers != nullptr;
}

void AutogradReducer::leave(const ModuleState& state) {
  if (participants_.buffers && !replica_.in_forked_child())
    participants_.buffers->leave(state.buffers);
}

// Around a forward.

bool AutogradReducer::tracks(const ModuleState& state) {
  const std::lock_guard lock(mutex_);
  close_stale_round();
  return round_ || replica_.model->is(state.parameters);
}

void AutogradReducer::track(const std::vector<ParameterInfo>& parameters, const Options& options) {
  const std::lock_guard lock(mutex_);
  auto model = std::make_unique<Model>(parameters, options, true, replica_.model->unfreeze_rule());
  if (round_) return;  // another thread has begun a backward since tracks()
  model->inherit_from(*replica_.model);
  replica_.model = std::move(model);
  if (replica_.bucket_reducer) replica_.model->match(*replica_.bucket_reducer);
}

bool AutogradReducer::has_grown(const std::vector<NamedTensor>& candidates) {
  const std::lock_guard lock(mutex_);
  return grew_after_ != rounds() && replica_.model->is_outgrown_by(candidates);
}

void AutogradReducer::take_buffers(const ModuleState& state, bool wanted, bool trains) {
  with_buffers(state,
               [&](const Buffers::List& own) { participants_.buffers->take(own, wanted, trains); });
}

void AutogradReducer::take_buffers_together(const ModuleState& state, bool wanted) {
  with_buffers(state, [&](const Buffers::List& own) {
    if (!round_is(State::open)) participants_.buffers->take_together(replica_, own, wanted);
  });
}

void AutogradReducer::with_buffers(const ModuleState& state,
                                   const std::function<void(const Buffers::List&)>& take) {
  const std::lock_guard lock(mutex_);
  if (!participants_.buffers || replica_.in_forked_child()) return;
  close_stale_round();
  // A tensor that torch.func is transforming has no values of its own to send or overwrite.
  const auto is_transformed = [](const NamedTensor& buffer) {
    return buffer.tensor.key_set().has_any(c10::functorch_transforms_ks);
  };
  if (std::ranges::any_of(state.buffers, is_transformed)) return;
  const NoModesGuard no_modes;
  const trace::Range range("brigade::buffers", torch_profiler);
  take(unwrapped(state.buffers));
}

void AutogradReducer::add_forward(const std::vector<at::Tensor>& outputs,
                                  std::optional<std::uint64_t> first_node, bool synchronizes,
                                  bool trains, const Candidates& candidates) {
  const std::lock_guard lock(mutex_);
  // On a GPU, autograd's threads make this thread's collectives.
  if (const auto& channel = replica_.channel) {
    callers::enrol(channel->members().global_ranks[channel->members().rank]);
  }
  close_stale_round();
  const auto untracked = candidates.value_or(std::vector<NamedTensor>{});
  if (trains && replica_.model->is_outgrown_by(untracked)) grew_after_ = rounds();
  if (first_node) {
    arming_.add_forward(*first_node, synchronizes);
  } else {
    arming_.arm_by_hand();
  }
  if (!arming_.follows_no_sync()) return;
  if (arming_.armed()) {
    if (!round_) model_in_doubt_ = candidates.has_value();
    attach_hooks(untracked);
  }

  Forward forward{Forward::Kind::unsynchronized};
  std::shared_ptr<KeepAlive> keep_alive;
  if (synchronizes) {
    forward = describe_synchronized(candidates);
    any_trainable_ |= forward.kind != Forward::Kind::frozen;
    if (!(keep_alive = keep_alive_.lock()))
      keep_alive_ = keep_alive = std::make_shared<KeepAlive>(engagements_);
    keep_alive->reducer = shared_from_this();
  }
  for (const at::Tensor& output : outputs)
    watch_output(output, forward, weak_from_this(), keep_alive);
}

// Hooks the tracked parameters and the candidates, and no others.
void AutogradReducer::attach_hooks(const std::vector<NamedTensor>& candidates) {
  const std::weak_ptr<Listener> self = weak_from_this();
  std::unordered_set<Identity> others;
  for (const NamedTensor& candidate : candidates) {
    others.insert(identity_of(candidate.tensor));
    replica_.hooks.attach(candidate.tensor, self);
  }
  for (const Parameter& one : replica_.model->parameters()) replica_.hooks.attach(one.tensor, self);
  if (inside_backward()) return;  // a hook may be running
  replica_.hooks.detach_if(
      [&](Identity id) { return replica_.model->find(id) == nullptr && !others.contains(id); });
}

Forward AutogradReducer::describe_synchronized(const Candidates& candidates) {
  using enum Forward::Kind;
  bool any_trains = false;
  bool any_frozen = false;
  const auto look_at = [&](const at::Tensor& tensor) {
    any_trains |= tensor.requires_grad();
    any_frozen |= !tensor.requires_grad() && (tensor.is_floating_point() || tensor.is_complex());
  };
  std::shared_ptr<std::vector<Identity>> identities;
  if (candidates) {
    identities = std::make_shared<std::vector<Identity>>();
    for (const NamedTensor& candidate : *candidates) {
      look_at(candidate.tensor);
      identities->push_back(identity_of(candidate.tensor));
    }
  } else {
    for (const Parameter& parameter : replica_.model->parameters()) {
      if (parameter.standing != Parameter::Standing::own) look_at(parameter.tensor);
    }
  }
  return {!any_trains ? frozen : any_frozen ? partial : whole, identities};
}

void AutogradReducer::drop_keep_alive() {
  const std::lock_guard lock(mutex_);
  if (const auto keep_alive = std::exchange(keep_alive_, {}).lock()) keep_alive->reducer.reset();
}

// During a backward. The backward gets a round where it crosses the output of a synchronised
// forward, or else where it first reaches a parameter, if `arming_` admits it.

void AutogradReducer::on_output(const Forward& forward) {
  const std::lock_guard lock(mutex_);
  if (round_ && !round_is(State::entered)) return;
  if (!replica_.hooks.any_wanted()) return;
  if (forward.kind == Forward::Kind::unsynchronized) {
    if (!round_ && arming_.armed()) arming_.admits(Graph());  // which may disarm it
    return;
  }
  if (!round_) enter(Graph());
  const auto identity = [](const Parameter& parameter) { return identity_of(parameter.tensor); };
  const bool own =
      !forward.candidates ||
      std::ranges::equal(*forward.candidates, replica_.model->parameters(), {}, {}, identity);
  round_->on_output(own ? forward.kind : Forward::Kind::borrowed);
}

void AutogradReducer::before_accumulation(Identity parameter) {
  const std::lock_guard lock(mutex_);
  const int graph_id = Graph::running_id();
  replica_.accumulated_since_round = true;
  if (!round_) {
    if (!arming_.may_average() || declined_graph_ == graph_id) return;
    follow_model();
    const Parameter* reached = replica_.model->find(parameter);
    if (reached == nullptr || reached->standing == Parameter::Standing::own) return;
    const Graph graph;
    if (!arming_.admits(graph)) {
      declined_graph_ = graph_id;
      return;
    }
    enter(graph);
  }
  const Parameter* tracked = replica_.model->find(parameter);
  if (tracked == nullptr || round_is(State::flushed)) return;
  if (!round_->has_read(graph_id)) add_graph(Graph());
  round_->before_accumulation(*tracked);
}

void AutogradReducer::after_accumulation(Identity parameter, const Arrival& arrival) {
  const std::lock_guard lock(mutex_);
  const Parameter* tracked = replica_.model->find(parameter);
  if (tracked != nullptr && round_is(State::open)) round_->after_accumulation(*tracked, arrival);
}

void AutogradReducer::follow_model() {
  if (std::exchange(model_in_doubt_, false)) replica_.owner.follow_model();
}

// Several reducers in one backward launch their GPU buckets in the order of the close, so that all
// ranks call their communicators in one order. The last to be wrapped goes first, since it usually
// is nearest to the loss. may_take_part() and has_launched_all() do not wait for a reducer that
// another thread is using.

bool AutogradReducer::may_take_part(const Graph& graph) {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock || (round_ && !round_is(State::entered))) return true;
  if ((round_ || arming_.may_average()) && replica_.hooks.any_reached()) return true;
  // The script's code may start a nested backward, whose graph cannot be seen from here.
  return any_trainable_ && (graph.runs_user_code() || arming_.is_crossed_by(graph));
}

bool AutogradReducer::has_launched_all() {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  return lock && round_ && round_->has_launched_all();
}

std::function<bool()> AutogradReducer::waits_for_turn_in(const Graph& graph) {
  auto ahead = connected_after(order_);
  std::erase_if(ahead, [&](const auto& weak) {
    const auto other = weak.lock();
    return !other || !other->may_take_part(graph);
  });
  if (ahead.empty()) return {};
  replica_.channel->members().log.debug("wrapped model ", order_, " follows ", ahead.size(),
                                        " more in this backward");
  return [ahead] {
    return std::ranges::any_of(ahead, [](const auto& weak) {
      const auto other = weak.lock();
      return other && !other->has_launched_all();
    });
  };
}

void AutogradReducer::before_collective() {
  for (const auto& weak : connected_after(0)) {
    const auto reducer = weak.lock();
    if (!reducer || !reducer->minds_collectives_.exchange(false)) continue;
    const WithoutGil unlocked;
    const std::lock_guard lock(reducer->mutex_);
    if (reducer->round_) reducer->round_->before_collective();
  }
}

void AutogradReducer::enter(const Graph& graph) {
  follow_model();
  if (!replica_.channel) {
    replica_.require_rank();
    replica_.owner.connect(shared_from_this());
  }
  pending_close_ = close_after_backward(shared_from_this());
  start_round(Cause::backward, waits_for_turn_in(graph));
  minds_collectives_ = participants_.overlap.minds_collectives();
  add_graph(graph);
}

void AutogradReducer::start_round(Cause cause, std::function<bool()> waits_for_turn) {
  round_.emplace(replica_, participants_, cause, std::move(waits_for_turn));
  ++*engagements_;
}

void AutogradReducer::add_graph(const Graph& graph) {
  arming_.forget_freed(graph);
  round_->read(graph);
}

// The close.

void AutogradReducer::flush(bool abandon) {
  const std::lock_guard lock(mutex_);
  minds_collectives_ = false;
  if (round_) round_->flush(abandon);
}

void AutogradReducer::finish() {
  const std::lock_guard lock(mutex_);
  if (!round_ || round_is(State::open)) return;
  const auto end = c10::make_scope_exit([&] { end_round(); });
  round_->finish();
}

void AutogradReducer::run_empty_round(Cause cause) {
  const std::lock_guard lock(mutex_);
  if (round_ || inside_backward() || replica_.in_forked_child()) return;
  start_round(cause, {});
  const auto end = c10::make_scope_exit([&] { end_round(); });
  round_->open();
  round_->flush(false);
  round_->finish();
}

void AutogradReducer::close_stale_round() {
  const std::lock_guard lock(mutex_);
  if (!round_ || round_is(State::flushed) || inside_backward()) return;
  if (const auto pending = pending_close_.lock()) {
    if (pending->guaranteed) return;  // so the backward is running, on another thread
    pending->cancelled = true;
  }
  const auto end = c10::make_scope_exit([&] { end_round(); });
  round_->flush(true);
  round_->finish();
  // The script may have cleared the gradients already, and the close has just written them.
  throw RoundAborted(
      "a backward that C++ started had left its averaging unfinished, and that has only now ended. "
      "Clear the gradients, and repeat this call.");
}

std::unique_lock<std::recursive_mutex> AutogradReducer::lock_for_step() {
  std::unique_lock lock(mutex_);
  close_stale_round();
  if (!round_) return lock;
  throw UsageError(
      "brigade.optim cannot step during a backward, as the gradients are not averaged until that "
      "ends. Call step() after backward().");
}

// As on stock DDP, one averaging answers all the forwards before it. So the reducer is no longer
// armed, Join's announcement is over, and the outputs stop keeping the reducer alive.
void AutogradReducer::end_round() {
  const bool was_step = round_->was_step();
  round_.reset();
  --*engagements_;
  if (!was_step) return;
  arming_.disarm();
  any_trainable_ = false;
  replica_.join.reset();
  drop_keep_alive();
}

}  // namespace brigade::ddp
