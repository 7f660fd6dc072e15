// One parameter's gradient on its way into a slot, and the result on its way back.
#pragma once

#include <functional>
#include <optional>

#include "bucket/layout.h"
#include "torch/ddp/tensors.h"

namespace brigade::ddp {

class Parameter {
 public:
  explicit Parameter(NamedTensor named);

  const std::string& name() const { return name_; }
  const at::Tensor& tensor() const { return tensor_; }
  c10::IntArrayRef sizes() const { return sizes_; }
  const at::Tensor& grad() const { return tensor_.grad(); }
  bool has_dense_grad() const { return grad().defined() && !grad().is_sparse(); }

  // Whether `tensor` is this parameter, still of the same type, shape and place.
  bool is(const at::Tensor& tensor) const;
  // Its count, type, device and layout. The caller adds the rest.
  TensorEntry make_entry() const;
  // Throws a UsageError if its gradient cannot be averaged.
  void require_averageable() const;

  // Hands over the dense `.grad`, and keeps its memory alive. If someone else may write to that
  // meanwhile, it is `shared`, and a copy goes instead. It is `visible` if the script may read it
  // before backward ends.
  Gradient stage(bool shared, bool visible);
  bool lies_at(SlotRef place) const {
    return is_plain(grad()) && grad().const_data_ptr() == place.address();
  }
  // Whether the script may have `.grad`, or a view of it that a hook took.
  bool grad_was_seen() const { return shown_ || was_seen(grad()); }
  bool staged() const { return staged_.defined(); }
  // What `.grad` has gained since.
  std::optional<Gradient> late_part();

  // Around each part that autograd adds to `.grad` in a round.
  void before_accumulation();
  void after_accumulation(const at::Tensor& part, bool part_was_seen);
  // Whether, in this backward, the script has removed the gradient, or changed it once it was
  // staged.
  bool was_dropped() const;
  bool was_edited() const;

  // The swap: points the staged gradient's storage at its slot and frees the old memory. An address
  // that has left through data_ptr() or DLPack leaves no trace, so the gradient must be one that
  // this backward made, and that the script has not seen. The engine must have released it.
  void try_swap(SlotRef place);
  // Makes `.grad` the slot's result: by the swap, by a copy, or as a new tensor.
  void deliver(SlotRef place);
  // Ends the round, with or without a result.
  void forget();

 private:
  bool fits_slot(const at::Tensor& gradient) const;
  at::Tensor slot_shaped_copy(const at::Tensor& gradient) const;
  Gradient describe(const at::Tensor& source) const;
  at::Tensor view_of(SlotRef place) const;
  bool may_lease();

  std::string name_;
  at::Tensor tensor_;
  // Of its gradient, as it lies in a slot.
  at::ScalarType type_;
  c10::Device device_;
  std::vector<std::int64_t> sizes_;
  std::vector<std::int64_t> strides_;

  std::weak_ptr<void> lease_;  // of the last gradient that was put into a slot
  std::uint64_t pause_ = 1;    // in rounds
  std::uint64_t pause_left_ = 0;

  // Of the round.
  bool accumulated_ = false;
  bool fresh_ = false;  // autograd made `.grad` in this backward
  bool shown_ = false;  // a hook was given the tensor that became `.grad`
  at::Tensor staged_;
  std::int64_t staged_version_ = 0;
  c10::Storage source_;  // what the engine reads; null once the result is in `staged_`
  at::Tensor handed_;    // the values that it was given, if `.grad` is visible
  bool grew_ = false;    // autograd has added to a staged gradient
  at::Tensor late_;
};

}  // namespace brigade::ddp
