// The wire for NVIDIA's GPUs. wire.cpp explains how it gives up on a collective.
#pragma once

#include <memory>

#include "device/cuda/device.h"
#include "transport/group.h"
#include "transport/nccl/library.h"
#include "transport/staged/wire.h"

namespace brigade::nccl {

// Opens a communicator of its own. Collective; every rank passes the same `id`.
std::unique_ptr<Wire> make_wire(const Group& group, std::shared_ptr<cuda::Gpu> gpu, Library library,
                                const ncclUniqueId& id);

}  // namespace brigade::nccl
