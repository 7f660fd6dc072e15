#include "torch/ddp/autograd.h"

#include <brigade/error.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <utility>

#include "torch/ddp/caller.h"
#include "torch/gil.h"

namespace brigade::ddp {
namespace {

namespace autograd = torch::autograd;
using autograd::variable_list;

// torch turns any C++ exception that crosses its engine into a RuntimeError. A Python exception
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

struct Before final : autograd::FunctionPreHook {
  explicit Before(std::function<void()> call) : call(std::move(call)) {}
  variable_list operator()(const variable_list& gradients) override {
    call();
    return gradients;
  }
  std::function<void()> call;
};

struct After final : autograd::FunctionPostHook {
  explicit After(std::function<void()> call, std::weak_ptr<Listener> listener = {})
      : call(std::move(call)), listener(std::move(listener)) {}
  variable_list operator()(const variable_list& outputs, const variable_list& /*inputs*/) override {
    call();
    return outputs;
  }
  std::function<void()> call;
  std::weak_ptr<Listener> listener;
};

// autograd.grad captures gradients instead of accumulating them.
bool running_backward_accumulates() {
  const auto* plan = autograd::get_current_graph_task_exec_info();
  return plan == nullptr || std::none_of(plan->begin(), plan->end(), [](const auto& node) {
           return node.second.captures_ != nullptr;
         });
}

// The listeners that one backward must close. An error makes the engine skip the callback that does
// so, and the backward's caller abandons them. If Python did not call it, the destructor does.
class Backward {
 public:
  Backward() = default;
  Backward(const Backward&) = delete;
  Backward& operator=(const Backward&) = delete;

  ~Backward() {
    if (!listeners_.empty()) abandon();
  }

  static void join(std::shared_ptr<Listener> listener) {
    // Autograd offers no place to keep something for one backward.
    static std::mutex mutex;
    static std::map<int, std::weak_ptr<Backward>> running;
    const std::lock_guard lock(mutex);
    std::erase_if(running, [](const auto& entry) { return entry.second.expired(); });

    auto& entry = running[autograd::get_current_graph_task_id()];
    auto backward = entry.lock();
    if (!backward) {
      entry = backward = std::make_shared<Backward>();
      autograd::Engine::get_default_engine().queue_callback([backward] { end(backward); });
    }
    const std::lock_guard adding(backward->mutex_);
    // Only a thread that lags behind a failure gets this error, and autograd drops it.
    if (!on_failure([backward] { backward->abandon(); })) throw Error("backward has failed.");
    backward->listeners_.push_back(std::move(listener));
  }

 private:
  void abandon() {
    const WithoutGil unlocked;
    const std::lock_guard lock(abandoning_);  // two callers can fail at once, and both must wait
    close(true);  // an error here must not hide the one that is on its way to the user
  }

  std::vector<std::shared_ptr<Listener>> take() {
    const std::lock_guard lock(mutex_);
    return std::exchange(listeners_, {});
  }

  static void end(const std::shared_ptr<Backward>& backward) {
    if (const auto outer = autograd::get_current_node()) {
      // That node started this backward. Its hooks run in the outer one.
      outer->add_post_hook(std::make_unique<After>([backward] {
        for (auto& listener : backward->take()) join(std::move(listener));
      }));
    } else if (const auto error = backward->close(false)) {
      keeping_error_types([&] { std::rethrow_exception(error); });
    }
  }

  // Every listener is closed, whatever befalls the others. Returns the first error.
  std::exception_ptr close(bool abandon) {
    auto listeners = take();
    std::sort(listeners.begin(), listeners.end(),
              [](const auto& a, const auto& b) { return a->order() < b->order(); });
    std::exception_ptr first;
    const auto each = [&](const auto& step) {
      for (const auto& listener : listeners) {
        try {
          step(*listener);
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
  std::vector<std::shared_ptr<Listener>> listeners_;
};

}  // namespace

struct AccumulatorHooks::Attachment {
  // A shared_ptr or an intrusive_ptr, by torch's version.
  using Node = decltype(autograd::impl::grad_accumulator(std::declval<at::Tensor>()));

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

void AccumulatorHooks::attach(const at::Tensor& parameter, const std::weak_ptr<Listener>& listener,
                              std::size_t index) {
  auto node = autograd::impl::grad_accumulator(parameter);  // null while it is frozen
  if (!node || (attachment_ && attachment_->node == node)) return;

  auto before = std::make_unique<Before>(
      [=] { tell(listener, [&](Listener& alive) { alive.before_accumulation(index); }); });
  auto after = std::make_unique<After>(
      [=] { tell(listener, [&](Listener& alive) { alive.after_accumulation(index); }); }, listener);
  attachment_.reset(new Attachment{node, before.get(), after.get()});
  node->add_pre_hook(std::move(before));
  node->add_post_hook(std::move(after));
}

bool AccumulatorHooks::contested() const {
  if (!attachment_) return false;
  const auto& hooks = attachment_->node->post_hooks();
  return std::any_of(hooks.begin(), hooks.end(), [&](const auto& hook) {
    if (hook.get() == attachment_->after) return false;
    const auto* other = dynamic_cast<const After*>(hook.get());
    const auto listener = other != nullptr ? other->listener.lock() : nullptr;
    return listener && listener->engaged();
  });
}

void watch_output(const at::Tensor& output, const std::weak_ptr<Listener>& listener,
                  const std::shared_ptr<void>& token) {
  // Changing a view in place cuts its own node out of the graph, but not its base's.
  if (output.is_view()) watch_output(at::Tensor(output._base()), listener, token);
  if (!output.grad_fn()) return;
  output.grad_fn()->add_pre_hook(std::make_unique<Before>([listener, token] {
    tell(listener, [](Listener& alive) {
      alive.on_output(running_backward_accumulates(),
                      autograd::get_current_graph_task_keep_graph());
    });
  }));
}

bool inside_backward() { return autograd::get_current_graph_task_id() != -1; }

void enlist(std::shared_ptr<Listener> listener) { Backward::join(std::move(listener)); }

}  // namespace brigade::ddp
