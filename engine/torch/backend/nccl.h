// CUDA tensors go to torch's own NCCL backend.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "torch/store.h"

namespace brigade::backend {

// torch's ProcessGroupNCCL for the members, or null if this process has no GPU or no NCCL. It
// connects at its first operation. The members must be watched. `options` may be null.
c10::intrusive_ptr<c10d::Backend> open_nccl(
    const TorchStore& store, const Membership& members,
    const c10::intrusive_ptr<c10d::Backend::Options>& options);

// Frees the streams that wait in these backends' collectives, for good. The current stream gets
// `grace` to finish first. Call it without the GIL; it ends by a deadline.
void abort_together(const std::vector<c10d::Backend*>& backends, std::chrono::milliseconds grace);

}  // namespace brigade::backend
