// The transport for host tensors of ranks on one host. Buckets live in shared memory: see
// fused_pass.h.
#pragma once

#include <memory>

#include "transport/shm/node.h"
#include "transport/transport.h"

namespace brigade::shm {

// The `node` must outlive the transport.
std::unique_ptr<Transport> make_transport(Node& node);

}  // namespace brigade::shm
