// A Store on MPI, through which the ranks of a C++ job ask each other why it is stuck.
//
// A thread of rank 0 holds the keys, and answers each call's message with one of its own. So a rank
// gets its answer whatever the programs' own threads are doing.
#pragma once

#include <brigade/communicator.h>

#include <memory>

#include "core/membership.h"

namespace brigade::mpi {

// Collective over MPI_COMM_WORLD, whose ranks are `members`. It needs MPI_THREAD_MULTIPLE.
//
// Any thread may call the store. It lasts until all ranks have begun MPI_Finalize, and its calls
// throw from then on.
std::shared_ptr<Store> open_world_store(const Membership& members);

}  // namespace brigade::mpi
