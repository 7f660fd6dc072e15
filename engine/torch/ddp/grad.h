// One parameter's `.grad` in one round: how it gets into its slot, and how the result gets back.
//
// The result comes back in one of three ways:
//
//   swap   `.grad` stays the same tensor, but its storage is pointed at the slot, which frees the
//          old memory. An address that has left through data_ptr() or DLPack leaves no trace, so
//          this needs a gradient that this backward made, and that the script cannot have seen.
//   copy   the slot is copied into `.grad`
//   view   if this rank had no gradient, `.grad` becomes a new tensor on the slot
//
// A Grad is used under its reducer's lock. A gradient that cannot be averaged is a UsageError.
#pragma once

#include <optional>

#include "torch/ddp/parameter.h"

namespace brigade::ddp {

class Grad {
 public:
  explicit Grad(Parameter& parameter) : parameter(parameter) {}

  // Around each part that autograd adds to `.grad`. `part` may be undefined.
  void before_accumulation();
  void after_accumulation(const at::Tensor& part, bool part_was_seen);
  // How many parts have come, the undefined ones included.
  int parts() const { return parts_; }

  // Returns the dense `.grad` for the engine to read, and keeps its memory alive. The gradient is
  // `visible` if the script may read or write it before backward ends, and `shared` if another
  // reducer has it too.
  Gradient hand_over(SlotRef slot, bool visible, bool shared);
  bool handed_over() const { return handed_.defined(); }
  bool lives_in(SlotRef slot) const { return handed_.const_data_ptr() == slot.address(); }
  // What `.grad` has gained since the hand-over.
  std::optional<Gradient> late_part();

  // Swaps if that is safe. The engine must have released the gradient. `round` is the round's
  // number.
  void try_swap(SlotRef slot, std::uint64_t round);
  // Makes `.grad` the slot's result, by a swap if one is still possible.
  void deliver(SlotRef slot, std::uint64_t round);

  Parameter& parameter;

 private:
  bool fits_slot(const at::Tensor& gradient) const;
  at::Tensor slot_shaped_copy(const at::Tensor& gradient) const;
  Gradient describe(const at::Tensor& source) const;
  at::Tensor view_of(SlotRef slot) const;

  int parts_ = 0;
  bool accumulated_ = false;       // one of the parts was defined
  bool made_by_backward_ = false;  // autograd made `.grad` in this backward
  bool seen_by_hook_ = false;      // a hook was given the tensor that became `.grad`

  at::Tensor handed_;  // `.grad` as it was handed over. It will hold the result.
  // What the engine reads: the memory of `handed_`, or a copy. Null once `handed_` lives in the
  // slot.
  c10::Storage source_;
  at::Tensor baseline_;         // `source_` as a tensor, if `.grad` is visible
  bool has_late_part_ = false;  // autograd has added to `.grad` since the hand-over
  at::Tensor late_;             // what autograd added
};

}  // namespace brigade::ddp
