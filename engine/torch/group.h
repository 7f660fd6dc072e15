// The engine's Group for the ranks of a torch process group.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "torch/store.h"
#include "transport/group.h"

namespace brigade {

// From torch's allocator: see GpuAllocator.
GpuBlock allocate_on_gpu(int gpu, std::size_t bytes);

// Collective. Any number of groups may be made on one store, in the same order on every rank.
// Call it without the GIL. Under mpirun, brigade._mpi adds connect_mpi. With a `parent` that holds
// all the members, they need not meet.
std::shared_ptr<Group> make_group(const TorchStore& store, std::string name, int rank,
                                  std::vector<int> global_ranks, Timeout timeout,
                                  const Group* parent = nullptr);

}  // namespace brigade
