// The transport for host tensors of ranks that do not all share memory. hosts.h does the work.
#pragma once

#include <memory>

#include "transport/shm/node.h"
#include "transport/transport.h"

namespace brigade::hierarchical {

// Collective. Without a `node` every rank counts as a host.
std::unique_ptr<Transport> make_transport(Group& group, std::unique_ptr<shm::Node> node);

}  // namespace brigade::hierarchical
