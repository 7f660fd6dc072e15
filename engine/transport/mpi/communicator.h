#pragma once

#include <brigade/communicator.h>

namespace brigade::mpi {

// As mpi_communicator(MPI_COMM_WORLD), for init(), which calls it once. If MPI allows calls from
// any thread, its ranks also get a store, so that a diagnosis covers all hosts.
Communicator world_communicator(Timeout timeout);

}  // namespace brigade::mpi
