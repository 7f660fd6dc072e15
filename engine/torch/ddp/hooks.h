// The two kinds of hook that brigade puts on autograd's nodes.
//
// Autograd's threads call them, and an exception there fails the backward.
#pragma once

#include <torch/csrc/autograd/function_hook.h>

#include <algorithm>
#include <functional>
#include <memory>
#include <type_traits>
#include <utility>

namespace brigade::ddp {

class Listener;

[[noreturn]] void refuse_compiled_autograd();

// Runs before its node, and leaves the gradients as they are.
struct Before final : torch::autograd::FunctionPreHook {
  using Gradients = torch::autograd::variable_list;

  explicit Before(std::function<void()> call) : call(std::move(call)) {}
  Gradients operator()(const Gradients& gradients) override {
    call();
    return gradients;
  }
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs&) const override {
    refuse_compiled_autograd();
  }
  std::function<void()> call;
};

// Runs after its node. `listener` lets the reducers that share a parameter find each other.
struct After final : torch::autograd::FunctionPostHook {
  using Gradients = torch::autograd::variable_list;

  // `call` is given what the node was given.
  explicit After(std::function<void(const Gradients&)> call, std::weak_ptr<Listener> listener = {})
      : call(std::move(call)), listener(std::move(listener)) {}
  Gradients operator()(const Gradients& outputs, const Gradients& inputs) override {
    call(inputs);
    return outputs;
  }
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs&) const override {
    refuse_compiled_autograd();
  }
  std::function<void(const Gradients&)> call;
  std::weak_ptr<Listener> listener;
};

// Whether one of a node's hooks is not brigade's.
template <class Hook>
bool any_foreign(const std::vector<std::unique_ptr<Hook>>& hooks) {
  using Ours = std::conditional_t<std::is_base_of_v<Hook, Before>, Before, After>;
  return std::ranges::any_of(hooks,
                             [](const auto& hook) { return !dynamic_cast<Ours*>(hook.get()); });
}

}  // namespace brigade::ddp
