#include "torch/ddp/autograd.h"

#include <algorithm>

namespace brigade::ddp {
namespace {

using internals::Gradients;

template <class Function>
void tell(const std::weak_ptr<Listener>& listener, const Function& function) {
  if (const auto alive = listener.lock()) keeping_error_types([&] { function(*alive); });
}

bool reached_python(const at::Tensor& tensor) {
  return internals::was_seen(tensor) ||
         (tensor.is_view() && internals::was_seen(internals::base_of(tensor)));
}

}  // namespace

void AccumulatorHooks::attach(const at::Tensor& parameter,
                              const std::weak_ptr<Listener>& listener) {
  const auto node = parameter.requires_grad() ? internals::grad_accumulator(parameter) : nullptr;
  const Identity id = identity_of(parameter);
  const auto known = hooks_.find(id);
  if (!node || (known != hooks_.end() && &known->second.node() == node.get())) return;

  const auto before = [=] {
    tell(listener, [&](Listener& alive) { alive.before_accumulation(id); });
  };
  const auto after = [=, accumulator = node.get()](const Gradients& inputs) {
    Arrival arrival{inputs.at(0)};
    if (arrival.gradient.defined()) {
      arrival.reached_python = reached_python(arrival.gradient);
      // A later hook on this node is given the gradient too.
      arrival.reached_user_code =
          internals::has_foreign_post_hooks(*accumulator) ||
          (arrival.reached_python && internals::has_foreign_pre_hooks(*accumulator));
    }
    tell(listener, [&](Listener& alive) { alive.after_accumulation(id, arrival); });
  };
  const auto is_engaged = [=] {
    const auto alive = listener.lock();
    return alive && alive->engaged();
  };
  hooks_.erase(id);
  hooks_.try_emplace(id, node, before, after, is_engaged);
}

void AccumulatorHooks::detach_if(const std::function<bool(Identity)>& is_gone) {
  std::erase_if(hooks_, [&](const auto& entry) { return is_gone(entry.first); });
}

bool AccumulatorHooks::any_wanted() const {
  return std::ranges::any_of(
      hooks_, [](const auto& entry) { return internals::is_wanted(entry.second.node()); });
}

bool AccumulatorHooks::any_reached() const {
  return std::ranges::any_of(hooks_, [](const auto& entry) {
    internals::Node& node = entry.second.node();
    return internals::is_wanted(node) &&
           internals::get_current_graph_task_nodes_in_graph()->contains(&node);
  });
}

bool AccumulatorHooks::is_shared(const at::Tensor& parameter) const {
  const auto found = hooks_.find(identity_of(parameter));
  return found != hooks_.end() && found->second.has_active_neighbour();
}

void watch_output(const at::Tensor& output, const Forward& forward,
                  const std::weak_ptr<Listener>& listener,
                  const std::shared_ptr<void>& keep_alive) {
  // Changing a view in place cuts its own node out of the graph, but not its base's.
  if (output.is_view()) watch_output(internals::base_of(output), forward, listener, keep_alive);
  if (!output.grad_fn()) return;
  internals::add_pre_hook(*output.grad_fn(), [forward, listener, keep_alive] {
    tell(listener, [&](Listener& alive) { alive.on_output(forward); });
  });
}

}  // namespace brigade::ddp
