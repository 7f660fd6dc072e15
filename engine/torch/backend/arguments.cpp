#include "torch/backend/arguments.h"

#include <brigade/error.h>

#include <algorithm>

namespace brigade::backend {

void require_one(const Operation& operation, std::size_t count) {
  if (count == 1) return;
  throw UsageError(cat(operation.name(), " takes one tensor or list from each process, not ", count,
                       ". Make a call for each, or use the coalesced form."));
}

void require_count(const Operation& operation, std::size_t count, std::size_t expected) {
  if (count == expected) return;
  throw UsageError(
      cat(operation.name(), " needs a list of ", expected, " tensors, but was given ", count, "."));
}

int checked_rank(const Operation& operation, std::int64_t rank, int size) {
  if (rank >= 0 && rank < size) return static_cast<int>(rank);
  throw UsageError(cat(operation.name(), " was given rank ", rank,
                       ", but the group's ranks are 0 to ", size - 1, "."));
}

void require_type(const Operation& operation, const at::Tensor& tensor, const at::Tensor& like) {
  if (tensor.scalar_type() == like.scalar_type()) return;
  throw UsageError(cat(operation.name(), " needs tensors of one type, but was given ",
                       name_of(tensor.scalar_type()), " and ", name_of(like.scalar_type()), "."));
}

void require_size(const Operation& operation, const at::Tensor& whole, const at::Tensor& part,
                  int times) {
  require_type(operation, whole, part);
  if (whole.numel() == part.numel() * times) return;
  throw UsageError(cat(operation.name(), " needs a tensor of ", part.numel() * times,
                       " elements to go with one of ", part.numel(), ", but was given one of ",
                       whole.numel(), "."));
}

bool equal_sizes(const Tensors& tensors) {
  return std::all_of(tensors.begin(), tensors.end(), [&](const at::Tensor& tensor) {
    return tensor.numel() == tensors.front().numel();
  });
}

Tensors rows_of(const at::Tensor& tensor, int count) {
  return tensor.view({count, tensor.numel() / count}).unbind();
}

}  // namespace brigade::backend
