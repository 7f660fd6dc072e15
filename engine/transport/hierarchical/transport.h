// The transport for several hosts that each have several ranks. pass.h shows how a bucket travels.
#pragma once

#include <memory>

#include "transport/shm/node.h"
#include "transport/transport.h"

namespace brigade::hierarchical {

// Shared memory within each host, and a network between them. `network` joins the ranks of
// node->rail, and is not used if that is empty.
std::unique_ptr<Transport> make_transport(const Group& group, std::unique_ptr<shm::Node> node,
                                          std::unique_ptr<Network> network);

}  // namespace brigade::hierarchical
