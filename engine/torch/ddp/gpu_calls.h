// Observes the script's own calls of torch.distributed, on whatever backend, as they pass
// through torch's dispatcher. Any thread may call these.
//
// Every collective is counted. A collective on a GPU takes its place in its group's LaunchOrder,
// and if a backward makes it, the reducers are told before it starts. Sends and receives have no
// place in that order.
#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "bucket/overlap.h"

namespace brigade::ddp {

// Observes from now on, and until the process ends. A later call changes nothing.
void observe_gpu_calls(void (*before_collective_in_backward)());

// The same order for all wrappers on that group, for as long as one of them holds it.
std::shared_ptr<LaunchOrder> launch_order_of(const c10d::ProcessGroup& group);

// The collectives that have been started on GPUs.
CollectiveCounts gpu_collectives();
// The collectives on GPUs and on CPUs.
CollectiveCounts all_collectives();

// While the returned handle lives, an event (a mark) is recorded before each collective in a
// wrapper's group.
std::shared_ptr<void> mark_collectives();
// Has the stream wait for the latest mark that its GPU has passed. The stream then
// follows the script's work up to a collective that is waiting for a peer.
void follow_last_mark(c10::Stream stream);

}  // namespace brigade::ddp
