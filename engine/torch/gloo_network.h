// A Network of Gloo's sends and receives. Those go straight between the caller's memory and the
// sockets, where its collectives would go through its threads and copies of their own.
#pragma once

#include <memory>
#include <vector>

#include "torch/gloo.h"

namespace brigade {

// Between the `ranks` of that Gloo, numbered in this order. One Gloo carries one at a time.
std::unique_ptr<Network> gloo_network(std::shared_ptr<const Gloo> gloo, std::vector<int> ranks);

}  // namespace brigade
