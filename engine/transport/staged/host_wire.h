#pragma once

#include <memory>

#include "transport/group.h"
#include "transport/transport.h"

namespace brigade {

// The staged transport for host tensors. Its stream is the thread that drives the network.
std::unique_ptr<Transport> make_network_transport(const Group& group,
                                                  std::unique_ptr<Network> network);

}  // namespace brigade
