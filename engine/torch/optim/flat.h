// A parameter and its gradient as the engine takes them: two runs of memory, with their elements in
// the same order. Where they are not so already, these are copies. It lasts for one step.
#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <string>

#include "optimizer/tensor.h"

namespace brigade::optim {

struct Flat {
  // Throws a UsageError if either is of a kind that the kernels cannot update.
  Flat(std::string name, at::Tensor parameter);

  // With no settings or state. It refers to this.
  optimizer::Tensor describe() const;
  // One of its state's arrays, laid out as the weights are.
  at::Tensor array_at(void* data, DType type) const;
  // After an update: makes that count as a write to the parameter.
  void finish() const;

  std::string name;
  at::Tensor parameter;
  at::Tensor weights;  // with the strides that empty_like() gives
  at::Tensor gradient;
  bool overlaps = false;
};

// Finds those whose parameters may have memory in common. One that is there twice is a UsageError.
void mark_overlaps(std::span<Flat> flats);

}  // namespace brigade::optim
