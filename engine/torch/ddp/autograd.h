// Where brigade hooks into torch's autograd. An exception in a hook fails the backward, and
// reaches its caller with its type.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <memory>
#include <unordered_map>
#include <vector>

#include "torch/ddp/tensors.h"

namespace brigade::ddp {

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

// The forward that made an output.
struct Forward {
  enum class Kind : std::uint8_t {
    unsynchronized,  // under no_sync()
    whole,           // with every parameter trainable
    partial,         // with some frozen
    frozen,          // with all frozen
    borrowed,        // with other tensors in the places of some
  } kind;
  // The parameters that the forward ran with, if those were not the tracked ones. Unless they are
  // the module's when backward comes, they were borrowed.
  std::shared_ptr<const std::vector<Identity>> candidates{};
};

// What autograd has just added to a `.grad`.
struct Arrival {
  const at::Tensor& gradient;  // it may be undefined
  bool reached_python = false;
  bool reached_user_code = false;  // through a hook on the parameter
};

// What autograd tells a reducer. Calls come from any of autograd's threads, without the GIL.
class Listener {
 public:
  virtual ~Listener() = default;

  virtual void before_accumulation(Identity parameter) = 0;
  virtual void after_accumulation(Identity parameter, const Arrival& arrival) = 0;
  // A backward, or autograd.grad, has reached an output that was given to watch_output().
  virtual void on_output(const Forward& forward) = 0;
  // Whether the listener may yet take part in a backward without another forward.
  virtual bool engaged() const = 0;

  // The two halves of the close. All listeners of a backward are flushed, then all finished, the
  // highest `order` first.
  virtual void flush(bool abandon) = 0;
  virtual void finish() = 0;
  virtual std::uint64_t order() const = 0;
};

// One listener's hooks on the accumulators of parameters. They keep those accumulators alive.
class AccumulatorHooks {
 public:
  // Cheap if the hooks are in place, and does nothing to a frozen parameter. A change of type or
  // device gives a parameter a new accumulator.
  void attach(const at::Tensor& parameter, const std::weak_ptr<Listener>& listener);
  void detach_if(const std::function<bool(Identity)>& is_gone);

  // False if the running backward is only for other tensors: autograd.grad, or backward(inputs=).
  bool any_wanted() const;
  // Whether the running backward's own graph leads to a parameter whose gradient it wants.
  bool any_reached() const;
  // Whether another engaged listener has hooks on this parameter too. Two reducers that share a
  // parameter each take a copy of its whole gradient, at the close.
  bool is_shared(const at::Tensor& parameter) const;

 private:
  std::unordered_map<Identity, internals::HookPair> hooks_;
};

// Has backward call on_output() as it reaches the output. The hook for that holds `keep_alive` for
// as long as the output's graph lives.
void watch_output(const at::Tensor& output, const Forward& forward,
                  const std::weak_ptr<Listener>& listener, const std::shared_ptr<void>& keep_alive);

}  // namespace brigade::ddp
