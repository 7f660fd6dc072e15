// What brigade knows of one parameter from round to round. A Parameter is used under its reducer's
// lock.
#pragma once

#include <limits>
#include <memory>
#include <string>
#include <vector>

#include "bucket/layout.h"
#include "torch/ddp/tensors.h"

namespace brigade::ddp {

// A parameter, with what its module says of it.
struct ParameterInfo : NamedTensor {
  bool normalization = false;
  bool sparse = false;  // its gradient is expected to be sparse
};

class Parameter {
 public:
  static constexpr std::size_t unknown = std::numeric_limits<std::size_t>::max();

  // Throws a UsageError if the parameter trains, and its gradient cannot be averaged.
  explicit Parameter(const ParameterInfo& info);

  const at::Tensor& grad() const { return tensor.grad(); }
  bool has_dense_grad() const { return grad().defined() && !grad().is_sparse(); }
  bool wants_slot() const { return has_dense_grad() || (tensor.requires_grad() && !sparse_); }
  // Whether `other` is this parameter, still of the same type, shape and device.
  bool is(const at::Tensor& other) const;
  // Throws a UsageError if its gradient cannot be averaged.
  void require_averageable() const;

  bool is_averaged() const { return standing == Standing::averaged; }
  // Whether the plan knows this parameter. If not, it may be on this rank alone.
  bool is_listed() const { return standing == Standing::averaged || standing == Standing::frozen; }
  // Whether the ranks have yet to decide if it is averaged: see Model::judge_unfrozen().
  bool awaits_verdict() const {
    return (standing == Standing::frozen || standing == Standing::late) && tensor.requires_grad();
  }

  // A lease for a gradient that is to live in the slot, or null if it must be copied instead.
  Lease try_lease(SlotRef slot, std::uint64_t round);

  const std::string name;
  const at::Tensor tensor;
  // Of its gradient, as it lies in a slot.
  const at::ScalarType type;
  const c10::Device device;
  const std::vector<std::int64_t> sizes;
  const std::vector<std::int64_t> strides;

  TensorEntry entry;            // the fields above, in the engine's terms
  std::size_t index = unknown;  // in the engine; unknown if it is new or has changed since the plan
  bool has_slot = false;
  bool is_new = false;  // it came after wrapping, and must yet take rank 0's values
  // Only UnfreezeRule::compared uses any but `averaged`.
  enum class Standing : std::uint8_t {
    averaged,
    frozen,  // it was not trainable at wrapping
    late,    // it came after wrapping
    own,     // it stays this rank's own
  } standing = Standing::averaged;
  // In how many parts its last gradient came, or 0 before the first. A layer that runs twice under
  // reentrant checkpointing is handed over after the second part, so that no part is late.
  int expected_parts = 0;

 private:
  bool sparse_;
  std::weak_ptr<void> lease_;  // of the last gradient that was put into a slot
  std::uint64_t pause_ = 1;    // in rounds: see try_lease()
  std::uint64_t paused_until_ = 0;
};

}  // namespace brigade::ddp
