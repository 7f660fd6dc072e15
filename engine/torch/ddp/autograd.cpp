#include "torch/ddp/autograd.h"

#include <brigade/error.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <utility>

#include "torch/ddp/caller.h"
#include "torch/ddp/tensors.h"
#include "torch/gil.h"

namespace brigade::ddp {
namespace {

using internals::Gradients;

// torch turns any C++ exception that crosses autograd into a RuntimeError. A Python exception
// keeps its type, so ours are translated first.
template <class Function>
void keeping_error_types(const Function& function) {
  try {
    function();
  } catch (const Error&) {
    const pybind11::gil_scoped_acquire gil;
    pybind11::cpp_function([error = std::current_exception()] { std::rethrow_exception(error); })();
  }
}

template <class Function>
void tell(const std::weak_ptr<Listener>& listener, const Function& function) {
  if (const auto alive = listener.lock()) keeping_error_types([&] { function(*alive); });
}

bool reached_python(const at::Tensor& tensor) {
  return internals::was_seen(tensor) ||
         (tensor.is_view() && internals::was_seen(internals::base_of(tensor)));
}

// The listeners that one backward must close. An error makes autograd skip the callback that does
// so, and the backward's caller abandons them. If Python did not call it, the destructor does.
class Backward {
 public:
  ~Backward() {
    if (!pending_.empty()) abandon();
  }

  static void add_to_running(std::shared_ptr<PendingClose> pending) {
    // Autograd offers no place to keep something for one backward.
    static std::mutex mutex;
    static std::map<int, std::weak_ptr<Backward>> running;
    const std::lock_guard lock(mutex);
    std::erase_if(running, [](const auto& entry) { return entry.second.expired(); });

    auto& entry = running[internals::get_current_graph_task_id()];
    auto backward = entry.lock();
    if (!backward) {
      entry = backward = std::make_shared<Backward>();
      internals::Engine::get_default_engine().queue_callback([backward] { end(backward); });
    }
    const std::lock_guard adding(backward->mutex_);
    // Only a thread that lags behind a failure gets this error, and autograd drops it.
    if (!on_failure([backward] { backward->abandon(); })) throw Error("backward has failed.");
    pending->guaranteed = python_call_depth() > 0;
    backward->pending_.push_back(std::move(pending));
  }

 private:
  void abandon() {
    const WithoutGil unlocked;
    const std::lock_guard lock(abandoning_);  // two callers can fail at once, and both must wait
    // An error here must not hide the one that is on its way to the user. If it has broken the
    // channel, the wrapper's next use throws it.
    close(true);
  }

  std::vector<std::shared_ptr<PendingClose>> take() {
    const std::lock_guard lock(mutex_);
    return std::exchange(pending_, {});
  }

  static void end(const std::shared_ptr<Backward>& backward) {
    if (auto* const outer = starting_node()) {
      // That node started this backward. Its hooks run in the outer one, unless it raises first.
      const std::lock_guard lock(backward->mutex_);
      for (const auto& pending : backward->pending_) pending->guaranteed = python_call_depth() > 1;
      internals::add_post_hook(*outer, [backward](const Gradients&) {
        for (auto& pending : backward->take()) add_to_running(std::move(pending));
      });
    } else if (const auto error = backward->close(false)) {
      keeping_error_types([&] { std::rethrow_exception(error); });
    }
  }

  // Every listener is closed, whatever befalls the others. Returns the first error.
  std::exception_ptr close(bool abandon) {
    auto all = take();
    std::ranges::sort(all, std::greater(),
                      [](const auto& pending) { return pending->listener->order(); });
    std::exception_ptr first;
    const auto each = [&](const auto& step) {
      for (const auto& pending : all) {
        try {
          if (pending->cancelled) {
            throw UsageError(
                "a backward that C++ started was still running when another thread called the "
                "wrapper, so its gradients were not averaged. Let the backward end first.");
          }
          step(*pending->listener);
        } catch (const std::exception&) {
          if (!first) first = std::current_exception();
        }
      }
    };
    each([&](Listener& listener) { listener.flush(abandon); });
    each([](Listener& listener) { listener.finish(); });
    return first;
  }

  std::mutex abandoning_;
  std::mutex mutex_;
  std::vector<std::shared_ptr<PendingClose>> pending_;
};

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

std::weak_ptr<PendingClose> close_after_backward(std::shared_ptr<Listener> listener) {
  const std::shared_ptr<PendingClose> pending(new PendingClose{std::move(listener)});
  Backward::add_to_running(pending);
  return pending;
}

}  // namespace brigade::ddp
