// CUDA tensors go to torch's own NCCL backend.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "torch/store.h"

namespace brigade::backend {

// torch's ProcessGroupNCCL for the members, or null if this process has no GPU or no NCCL. It
// connects at its first operation. Collective, with or without a GPU. `options` may be null.
c10::intrusive_ptr<c10d::Backend> open_nccl(
    const TorchStore& store, Membership members,
    const c10::intrusive_ptr<c10d::Backend::Options>& options);

}  // namespace brigade::backend
