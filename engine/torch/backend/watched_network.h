// MPI does not tell that a peer has left, or has given up. A group's Gloo connections do.
#pragma once

#include <memory>
#include <vector>

#include "torch/gloo.h"

namespace brigade::backend {

// The same network, between those `ranks` of the members. A wait for a peer whose connection has
// closed ends in a PeerError, and hanging up closes this rank's connections.
std::unique_ptr<Network> watched_by_gloo(std::unique_ptr<Network> network,
                                         std::shared_ptr<const Gloo> gloo, std::vector<int> ranks,
                                         Membership members);

}  // namespace brigade::backend
