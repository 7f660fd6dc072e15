// Sets up the transport for a GPU.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "transport/group.h"
#include "transport/transport.h"

namespace brigade::nccl {

// Every rank's text, in rank order.
using AllGather = std::function<std::vector<std::string>(const std::string&)>;

// The staged transport over NCCL, for one GPU of each rank, once it has passed the self-check.
// Collective: if any rank cannot take part, every rank throws an error that names it. NCCL
// connects what it needs for reductions of up to `largest` bytes now, and the rest at first use.
std::unique_ptr<Transport> make_transport(const Group& group, DeviceId device, std::size_t largest,
                                          const AllGather& all_gather);

}  // namespace brigade::nccl
