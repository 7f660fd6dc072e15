// Storages that live in a bucket's slot, and not in torch's allocator. Any thread may call these.
#pragma once

#include <ATen/core/Tensor.h>

#include "bucket/layout.h"

namespace brigade::ddp {

// Frees the storage's memory, and gives it the slot's. The storage holds the lease from then on.
void point_at(SlotRef slot, Lease lease, const c10::Storage& storage);

// Before a GPU's gradients are leased. torch's own allocator ignores Tensor.record_stream on memory
// that is not its own, so from now on brigade handles those calls itself. Other allocators may
// crash on such memory, and under them no gradient on a GPU is leased.
void prepare_gpu_leases(bool native_allocator);
bool may_lease(c10::Device device);

// What to give to NCCL in place of a tensor that may be a gradient in its bucket. NCCL's stream is
// not known, and the script may drop both the gradient and the work before that stream is done.
at::Tensor safe_to_send(const at::Tensor& tensor);
at::Tensor safe_to_receive(const at::Tensor& tensor);

}  // namespace brigade::ddp
