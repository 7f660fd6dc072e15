// The transport for host tensors of ranks that do not all share memory. It uses shared memory
// within each host, and a network between hosts. pass.h shows how.
#pragma once

#include <memory>

#include "transport/shm/node.h"
#include "transport/transport.h"

namespace brigade::hierarchical {

// Collective. The `node` must outlive the transport. Without one, every rank counts as a host.
std::unique_ptr<Transport> make_transport(Group& group, shm::Node* node);

}  // namespace brigade::hierarchical
