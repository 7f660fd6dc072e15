// Observes the script's own calls of torch.distributed, on whatever backend, as they pass
// through torch's dispatcher. Any thread may call these.
//
// A collective is counted. One on a GPU takes its place in its group's LaunchOrder. One that a
// backward makes is announced before it starts. Sends and receives have no place in that order.
#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "bucket/overlap.h"

namespace brigade::ddp {

// From now on, and until the process ends. A later call changes nothing.
void observe_gpu_calls(void (*before_collective_in_backward)());

// The same one for all wrappers on that group, for as long as one of them holds it.
std::shared_ptr<LaunchOrder> launch_order_of(const c10d::ProcessGroup& group);

CollectiveCounts gpu_collectives();
// With those on CPUs.
CollectiveCounts all_collectives();

// While a result lives, an event is recorded before each collective in a wrapper's group.
std::shared_ptr<void> mark_collectives();
// Has the stream wait for the latest of those events that its GPU has passed. The stream then
// follows the script's work up to a collective that is waiting for a peer.
void follow_last_mark(c10::Stream stream);

}  // namespace brigade::ddp
