// Between a plan by indices, which the engine runs, and one by names, which users keep.
//
// These are pure functions.
#pragma once

#include <brigade/plan.h>

#include <span>
#include <string>
#include <vector>

#include "bucket/plan.h"

namespace brigade {

ReducerPlan describe_plan(std::span<const TensorEntry> tensors, const Plan& plan);

// What make_plan needs to give those buckets.
struct Cuts {
  std::vector<std::size_t> order;
  std::vector<std::int64_t> splits;
};
// Throws a UsageError that names the first tensor that differs. Tensors that the plan has in no
// bucket come last, in one of their own.
Cuts unfold_plan(const ReducerPlan& plan, std::span<const TensorEntry> tensors);

std::string encode_plan(const ReducerPlan& plan);
// Throws a UsageError, which calls the text by its `source`.
ReducerPlan decode_plan(const std::string& text, const std::string& source);

}  // namespace brigade
