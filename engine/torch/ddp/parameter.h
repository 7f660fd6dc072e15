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
  const at::Tensor& grad() const { return tensor_.grad(); }
  bool has_dense_grad() const { return grad().defined() && !grad().is_sparse(); }

  // Whether `tensor` is this parameter, still of the same type, shape and place.
  bool is(const at::Tensor& tensor) const;
  // Its count, type, device and layout. The caller adds the rest.
  TensorEntry make_entry() const;
  // Throws a UsageError if no bucket can hold its gradient.
  void require_number_type() const;

  // Hands over the dense `.grad`, and keeps its memory alive. If someone else may write to that
  // meanwhile, it is `shared`, and a copy goes instead.
  Gradient stage(bool shared);
  bool staged() const { return staged_.defined(); }
  // Takes the staged gradient off the parameter, so that what autograd adds next stays apart.
  void divert();
  std::optional<Gradient> late_part();

  // The swap: points the staged gradient's storage at its slot and frees the old memory, if nothing
  // else can see that. The engine must have released the gradient.
  void try_swap(Layout::Place place);
  // Makes `.grad` the slot's result: by the swap, by a copy, or as a new tensor.
  void deliver(Layout::Place place);
  // Ends the round, with or without a result.
  void forget();

 private:
  bool fits_slot(const at::Tensor& gradient) const;
  at::Tensor slot_shaped_copy(const at::Tensor& gradient) const;
  Gradient describe(const at::Tensor& source) const;
  at::Tensor view_of(Layout::Place place) const;

  std::string name_;
  at::Tensor tensor_;
  // Of its gradient, as it lies in a slot.
  at::ScalarType type_;
  c10::Device device_;
  std::vector<std::int64_t> sizes_;
  std::vector<std::int64_t> strides_;

  at::Tensor staged_;
  c10::Storage source_;  // what the engine reads; null once the result is in `staged_`
  at::Tensor late_;
  bool diverted_ = false;
};

}  // namespace brigade::ddp
