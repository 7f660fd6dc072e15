// Checks of a call's arguments. Each throws a UsageError that names the call, before it is queued.
#pragma once

#include "torch/backend/operation.h"

namespace brigade::backend {

// An operation with the `timeout` and `asyncOp` of torch's options.
template <class Options>
Operation make_operation(c10d::OpType type, const char* title, const Options& options) {
  return {.type = type, .title = title, .async = options.asyncOp, .timeout = options.timeout};
}

// torch passes lists for a process with several GPUs, which it no longer supports.
void require_one(const Operation& operation, std::size_t count);
// `count` tensors where there must be `expected`, which is usually one for each rank.
void require_count(const Operation& operation, std::size_t count, std::size_t expected);
int checked_rank(const Operation& operation, std::int64_t rank, int size);
void require_type(const Operation& operation, const at::Tensor& tensor, const at::Tensor& like);
// `whole` has the type of `part`, and `times` as many elements.
void require_size(const Operation& operation, const at::Tensor& whole, const at::Tensor& part,
                  int times = 1);

bool equal_sizes(const Tensors& tensors);
// A contiguous tensor as `count` equal rows.
Tensors rows_of(const at::Tensor& tensor, int count);

}  // namespace brigade::backend
