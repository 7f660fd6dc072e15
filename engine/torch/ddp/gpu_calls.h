// Observes the script's own calls of torch.distributed on GPUs, on whatever backend, as they pass
// through torch's dispatcher. Any thread may call these.
//
// A collective is counted, and takes its place in its group's LaunchOrder. One that a backward
// makes is announced before it starts. Sends and receives have no place in that order.
#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "bucket/overlap.h"

namespace brigade::ddp {

// From now on, and until the process ends. A later call changes nothing.
void observe_gpu_calls(void (*before_collective_in_backward)());

// The same one for all wrappers on that group, for as long as one of them holds it.
std::shared_ptr<LaunchOrder> launch_order_of(const c10d::ProcessGroup& group);

CollectiveCounts gpu_collectives();

}  // namespace brigade::ddp
