// Which tensor goes where in which bucket.
//
// Plain values and pure functions, for any thread. Planner (planner.h) decides when to make a plan.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "bucket/tensor.h"
#include "transport/transport.h"

namespace brigade {

// In elements.
struct Slot {
  std::size_t tensor = 0;
  std::size_t offset = 0;
  std::size_t count = 0;

  bool operator==(const Slot&) const = default;
};

struct BucketPlan {
  DeviceId device{};
  DType type{};
  const Codec* codec = nullptr;
  std::vector<Slot> slots{};
  std::size_t count = 0;  // of elements, padding included

  BucketShape shape() const { return {count, slots.size(), type, codec}; }
  bool operator==(const BucketPlan&) const = default;
};

// In the order of launch.
using Plan = std::vector<BucketPlan>;

// Throws a UsageError unless the options give one sound way to cut this many tensors.
void check_cuts(const Options& options, std::size_t tensors);

// `order` lists every tensor, in the order in which gradients are expected. Split indices count
// from its end. `alignment` gives a device's, in bytes.
Plan make_plan(std::span<const TensorEntry> tensors, std::span<const std::size_t> order,
               const Options& options, const std::function<std::size_t(DeviceId)>& alignment);

}  // namespace brigade
