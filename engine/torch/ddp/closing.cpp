#include "torch/ddp/closing.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "torch/gil.h"

namespace brigade::ddp {
namespace {

using internals::BackwardLocals;
constexpr const char* call_key = "brigade";

class Backward;

// One call of run_backward from Python. It poses as a Python object to be kept in BackwardLocals,
// but holds none, so any thread can free it without the GIL.
class PythonCall : public c10::SafePyObject {
 public:
  PythonCall() : SafePyObject(nullptr, nullptr) {}

  static std::shared_ptr<PythonCall> current() {
    if (!BackwardLocals::contains(call_key)) return nullptr;
    return std::static_pointer_cast<PythonCall>(BackwardLocals::get(call_key));
  }

  const std::shared_ptr<PythonCall> outer = current();
  const int depth = outer ? outer->depth + 1 : 1;
  // The node of another backward that made this call, or null. It outlives the call.
  internals::Node* const starter = internals::get_current_node().get();

  // Has this call and every call around it abandon the backward, if they raise. False if one of
  // them has raised already.
  bool add(const std::shared_ptr<Backward>& backward) {
    if (outer && !outer->add(backward)) return false;
    const std::lock_guard lock(mutex_);
    if (!failed_) backwards_.push_back(backward);
    return !failed_;
  }

  // Returns the backwards that must be abandoned.
  std::vector<std::shared_ptr<Backward>> fail() {
    const std::lock_guard lock(mutex_);
    failed_ = true;
    return std::exchange(backwards_, {});
  }

 private:
  std::mutex mutex_;
  bool failed_ = false;
  std::vector<std::shared_ptr<Backward>> backwards_;
};

// The listeners that one backward must close.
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
    if (const auto call = PythonCall::current(); call && !call->add(backward))
      throw Error("backward has failed.");
    pending->guaranteed = python_call_depth() > 0;
    backward->pending_.push_back(std::move(pending));
  }

  void abandon() {
    const WithoutGil unlocked;
    const std::lock_guard lock(abandoning_);  // two callers can fail at once, and both must wait
    // An error here must not hide the one that is on its way to the user. If it has broken the
    // channel, the wrapper's next use throws it.
    close(true);
  }

 private:
  std::vector<std::shared_ptr<PendingClose>> take() {
    const std::lock_guard lock(mutex_);
    return std::exchange(pending_, {});
  }

  static void end(const std::shared_ptr<Backward>& backward) {
    // This runs on whichever thread ends the backward, which need not be the starter's. But a
    // backward that C++ started has no call of its own to tell the starter.
    const auto call = PythonCall::current();
    auto* const outer =
        call && call->starter != nullptr ? call->starter : internals::get_current_node().get();
    if (outer != nullptr) {
      // That node started this backward. Its hooks run in the outer one, unless it raises first.
      const std::lock_guard lock(backward->mutex_);
      for (const auto& pending : backward->pending_) pending->guaranteed = python_call_depth() > 1;
      internals::add_post_hook(*outer, [backward](const internals::Gradients&) {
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

pybind11::cpp_function with_cleanup(pybind11::object run_backward) {
  return {
      [run = std::move(run_backward)](const pybind11::args& args, const pybind11::kwargs& kwargs) {
        const auto call = std::make_shared<PythonCall>();
        const auto restore = c10::make_scope_exit([before = BackwardLocals::get_state()]() mutable {
          BackwardLocals::set_state(std::move(before));
        });
        BackwardLocals::set(call_key, call);
        try {
          return run(*args, **kwargs);
        } catch (const pybind11::error_already_set&) {
          for (const auto& backward : call->fail()) backward->abandon();
          throw;
        }
      }};
}

int python_call_depth() {
  const auto call = PythonCall::current();
  return call ? call->depth : 0;
}

std::weak_ptr<PendingClose> close_after_backward(std::shared_ptr<Listener> listener) {
  const std::shared_ptr<PendingClose> pending(new PendingClose{std::move(listener)});
  Backward::add_to_running(pending);
  return pending;
}

}  // namespace brigade::ddp
