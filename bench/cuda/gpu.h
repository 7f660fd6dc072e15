// What brigade-bench needs of CUDA and NCCL, without their headers.
#pragma once

#include <memory>
#include <string>

#include "../contenders.h"
#include "device/device.h"

namespace brigade::bench {

// The GPU of this local rank, or the only one that the process sees. It becomes the current one.
std::unique_ptr<Device> open_gpu(int local_rank);

// The current GPU's model.
std::string gpu_name();

// ncclAllReduce as a hand-written trainer calls it, with nothing of brigade's around it.
// Collective.
Allreduce plain_nccl();

}  // namespace brigade::bench
