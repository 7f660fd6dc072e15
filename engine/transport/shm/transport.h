// The transport for one host.
#pragma once

#include <memory>

#include "transport/shm/node.h"
#include "transport/transport.h"

namespace brigade::shm {

// For host tensors of ranks on one host. Buckets live in shared memory: see fused_pass.h.
std::unique_ptr<Transport> make_transport(std::unique_ptr<Node> node);

}  // namespace brigade::shm
