#include "torch/ddp/autograd.h"

#include <brigade/error.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <utility>

#include "torch/ddp/caller.h"
#include "torch/ddp/hooks.h"
#include "torch/ddp/tensors.h"
#include "torch/gil.h"

namespace brigade::ddp {
namespace {

namespace autograd = torch::autograd;
using autograd::variable_list;

// torch turns any C++ exception that crosses autograd into a RuntimeError. A Python exception
// keeps its type, so ours are translated first.
template <class Call>
void keeping_error_types(const Call& call) {
  try {
    call();
  } catch (const Error&) {
    const pybind11::gil_scoped_acquire gil;
    pybind11::cpp_function([error = std::current_exception()] { std::rethrow_exception(error); })();
  }
}

template <class Call>
void tell(const std::weak_ptr<Listener>& listener, const Call& call) {
  if (const auto alive = listener.lock()) keeping_error_types([&] { call(*alive); });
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
      outer->add_post_hook(std::make_unique<After>([backward](const variable_list&) {
        for (auto& pending : backward->take()) add_to_running(std::move(pending));
      }));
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

struct AccumulatorHooks::Attachment {
  // A shared_ptr or an intrusive_ptr, by torch's version.
  using Node = decltype(internals::grad_accumulator(std::declval<at::Tensor>()));

  ~Attachment() {
    std::erase_if(node->pre_hooks(), [&](const auto& hook) { return hook.get() == before; });
    std::erase_if(node->post_hooks(), [&](const auto& hook) { return hook.get() == after; });
  }

  Node node;
  const autograd::FunctionPreHook* before = nullptr;
  const autograd::FunctionPostHook* after = nullptr;
};

AccumulatorHooks::AccumulatorHooks() = default;
AccumulatorHooks::AccumulatorHooks(AccumulatorHooks&&) noexcept = default;
AccumulatorHooks& AccumulatorHooks::operator=(AccumulatorHooks&&) noexcept = default;
AccumulatorHooks::~AccumulatorHooks() = default;

void AccumulatorHooks::attach(const at::Tensor& parameter,
                              const std::weak_ptr<Listener>& listener) {
  auto node = internals::grad_accumulator(parameter);  // null while it is frozen
  if (!node || (attachment_ && attachment_->node == node)) return;

  const Identity id = identity_of(parameter);
  auto before = std::make_unique<Before>(
      [=] { tell(listener, [&](Listener& alive) { alive.before_accumulation(id); }); });
  auto after = std::make_unique<After>(
      [=, owner = node.get()](const variable_list& inputs) {
        Arrival arrival{inputs.at(0)};
        if (arrival.gradient.defined()) {
          arrival.reached_python = reached_python(arrival.gradient);
          // A later hook on this node is given it too.
          arrival.reached_user_code =
              any_foreign(owner->post_hooks()) ||
              (arrival.reached_python &&
               (!owner->tensor_pre_hooks().empty() || any_foreign(owner->pre_hooks())));
        }
        tell(listener, [&](Listener& alive) { alive.after_accumulation(id, arrival); });
      },
      listener);
  attachment_.reset(new Attachment{node, before.get(), after.get()});
  node->add_pre_hook(std::move(before));
  node->add_post_hook(std::move(after));
}

bool AccumulatorHooks::is_target() const {
  if (!attachment_) return false;
  // Autograd makes this table only for a backward that was given inputs.
  const auto* plan = internals::get_current_graph_task_exec_info();
  if (plan == nullptr || plan->empty()) return true;
  const auto found = plan->find(attachment_->node.get());
  return found != plan->end() && found->second.needed_;
}

bool AccumulatorHooks::is_reached() const {
  return is_target() &&
         internals::get_current_graph_task_nodes_in_graph()->contains(attachment_->node.get());
}

bool AccumulatorHooks::is_shared() const {
  if (!attachment_) return false;
  const auto& hooks = attachment_->node->post_hooks();
  return std::any_of(hooks.begin(), hooks.end(), [&](const auto& hook) {
    if (hook.get() == attachment_->after) return false;
    const auto* other = dynamic_cast<const After*>(hook.get());
    const auto listener = other != nullptr ? other->listener.lock() : nullptr;
    return listener && listener->engaged();
  });
}

void watch_output(const at::Tensor& output, const Forward& forward,
                  const std::weak_ptr<Listener>& listener,
                  const std::shared_ptr<void>& keep_alive) {
  // Changing a view in place cuts its own node out of the graph, but not its base's.
  if (output.is_view()) watch_output(internals::base_of(output), forward, listener, keep_alive);
  if (!output.grad_fn()) return;
  output.grad_fn()->add_pre_hook(std::make_unique<Before>([forward, listener, keep_alive] {
    tell(listener, [&](Listener& alive) { alive.on_output(forward); });
  }));
}

void refuse_compiled_autograd() {
  throw UsageError(
      "brigade does not support compiled autograd, which cannot trace the hooks that hand "
      "gradients over. Turn torch._dynamo.config.compiled_autograd off: torch.compile works "
      "without it.");
}

std::weak_ptr<PendingClose> close_after_backward(std::shared_ptr<Listener> listener) {
  const std::shared_ptr<PendingClose> pending(new PendingClose{std::move(listener)});
  Backward::add_to_running(pending);
  return pending;
}

}  // namespace brigade::ddp
