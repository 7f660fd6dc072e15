// The transport for one host.
#pragma once

#include <memory>

#include "transport/shm/fused_pass.h"
#include "transport/shm/node.h"
#include "transport/transport.h"

namespace brigade::shm {

// For host tensors of ranks on one host. Buckets live in shared memory: see fused_pass.h.
std::unique_ptr<Transport> make_transport(std::unique_ptr<Node> node);

// Every rank's copy of a bucket that such a transport allocated.
std::span<const BucketView> views_of(const BucketMemory& memory);

}  // namespace brigade::shm
