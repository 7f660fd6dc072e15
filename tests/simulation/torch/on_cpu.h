// The results of ATen's CUDA operators, worked out on CPU tensors.
#pragma once

#include <ATen/ATen.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <optional>
#include <vector>

namespace brigade::simulation {

using Stack = std::vector<c10::IValue>;

// Takes the operator's arguments and returns its results. A random operator needs a `seed`.
Stack compute_on_cpu(const c10::OperatorHandle& op, Stack stack, std::optional<std::uint64_t> seed);

// The value, with `function` applied to each defined tensor in it.
c10::IValue map_tensors(const c10::IValue& value,
                        const std::function<at::Tensor(const at::Tensor&)>& function);

inline bool is_written(const c10::Argument& argument) {
  // Batch normalisation updates these, though its schemas do not say so.
  return (argument.alias_info() && argument.alias_info()->isWrite()) ||
         argument.name().starts_with("running_");
}

inline bool is_narrow(at::ScalarType type) { return type == at::kHalf || type == at::kBFloat16; }

}  // namespace brigade::simulation
