// Tries a GPU before any gradient is trusted to it.
#pragma once

#include <string>

#include "device/cuda/device.h"
#include "transport/group.h"
#include "transport/transport.h"

namespace brigade::nccl {

// Sends known values through every kernel and collective, at awkward lengths and alignments, and
// returns the first way in which they differ from the CPU's results, or nothing. Collective.
//
// It also loads each kernel, which CUDA otherwise does at its first launch. That can wait for the
// whole GPU, and so for a collective in flight.
std::string self_check(Transport& transport, cuda::Gpu& gpu, const Group& group,
                       std::size_t largest);

}  // namespace brigade::nccl
