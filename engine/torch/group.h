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

// It makes no call to a peer.
std::shared_ptr<Group> make_group(std::string name, int rank, std::vector<int> global_ranks,
                                  Timeout timeout);

// Makes a new group, or a new generation of one, ready to open channels. Collective, but with a
// `parent` that holds all the members they need not meet. Any number of groups may meet on one
// store, in the same order on every rank. Call it without the GIL. Under mpirun, brigade._mpi adds
// connect_mpi.
void meet(Group& group, const TorchStore& store, const Group* parent);

}  // namespace brigade
