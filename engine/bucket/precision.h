// Which type each tensor travels in. These are pure functions.
#pragma once

#include <span>

#include "bucket/tensor.h"

namespace brigade {

// Sets each tensor's codec, by the policy that Options describes. A policy that contradicts
// itself or names nothing is a UsageError.
void assign_wire_types(std::span<TensorEntry> tensors, const Options& options);

// Whether a pattern of wire_allow or wire_deny names any of the tensors.
bool matches_any(const std::string& pattern, std::span<const TensorEntry> tensors);

}  // namespace brigade
