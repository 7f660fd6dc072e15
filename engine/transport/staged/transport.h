// The transport for GPUs. It encodes a bucket, has a wire move it, and decodes the result, all on a
// stream of its own.
#pragma once

#include <memory>

#include "transport/staged/gpu_wire.h"
#include "transport/transport.h"

namespace brigade {

// `scratch_bytes` is the most that it holds of one step of a collective.
std::unique_ptr<Transport> make_staged_transport(std::unique_ptr<GpuWire> wire,
                                                 std::size_t scratch_bytes);

}  // namespace brigade
