// The transport for GPUs. Its work runs in stages, on a wire.
#pragma once

#include <memory>

#include "transport/group.h"
#include "transport/staged/wire.h"
#include "transport/transport.h"

namespace brigade {

// Packs a bucket, calls the wire, and finishes with the mean kernel, all on a stream of its own.
std::unique_ptr<Transport> make_staged_transport(const Group& group, std::shared_ptr<Device> device,
                                                 std::unique_ptr<Wire> wire);

}  // namespace brigade
