#include "torch/ddp/caller.h"

#include <c10/util/ScopeExit.h>

#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "torch/internals.h"

namespace brigade::ddp {
namespace {

using internals::BackwardLocals;
constexpr const char* call_key = "brigade";

// One call of run_backward. It poses as a Python object to be kept in BackwardLocals, but holds
// none, so any thread can free it without the GIL.
class BackwardCall : public c10::SafePyObject {
 public:
  BackwardCall() : SafePyObject(nullptr, nullptr) {}

  static std::shared_ptr<BackwardCall> current() {
    if (!BackwardLocals::contains(call_key)) return nullptr;
    return std::static_pointer_cast<BackwardCall>(BackwardLocals::get(call_key));
  }

  int depth() const { return outer_ ? outer_->depth() + 1 : 1; }

  torch::autograd::Node* starter() const { return starter_; }

  bool add(const Cleanup& cleanup) {
    if (outer_ && !outer_->add(cleanup)) return false;
    const std::lock_guard lock(mutex_);
    if (!failed_) cleanups_.push_back(cleanup);
    return !failed_;
  }

  void fail() {
    std::unique_lock lock(mutex_);
    failed_ = true;
    const auto cleanups = std::exchange(cleanups_, {});
    lock.unlock();
    for (const Cleanup& cleanup : cleanups) cleanup();
  }

 private:
  const std::shared_ptr<BackwardCall> outer_ = current();
  torch::autograd::Node* const starter_ = internals::get_current_node().get();  // outlives the call
  std::mutex mutex_;
  bool failed_ = false;
  std::vector<Cleanup> cleanups_;
};

}  // namespace

pybind11::cpp_function with_cleanup(pybind11::object run_backward) {
  return {
      [run = std::move(run_backward)](const pybind11::args& args, const pybind11::kwargs& kwargs) {
        const auto call = std::make_shared<BackwardCall>();
        const auto restore = c10::make_scope_exit([before = BackwardLocals::get_state()]() mutable {
          BackwardLocals::set_state(std::move(before));
        });
        BackwardLocals::set(call_key, call);
        try {
          return run(*args, **kwargs);
        } catch (const pybind11::error_already_set&) {
          call->fail();
          throw;
        }
      }};
}

int python_call_depth() {
  const auto call = BackwardCall::current();
  return call ? call->depth() : 0;
}

// A backward that C++ started has no call of its own.
torch::autograd::Node* starting_node() {
  const auto call = BackwardCall::current();
  return call && call->starter() != nullptr ? call->starter() : internals::get_current_node().get();
}

bool on_failure(const Cleanup& cleanup) {
  const auto call = BackwardCall::current();
  return !call || call->add(cleanup);
}

}  // namespace brigade::ddp
