// For programs that run under mpirun.
#pragma once

#include <brigade/communicator.h>
#include <mpi.h>

namespace brigade {

// Collective over `comm`, which is duplicated. Between hosts brigade calls MPI from a thread of its
// own: start MPI with MPI_THREAD_MULTIPLE, or with MPI_THREAD_SERIALIZED if you make no MPI call
// during a round.
BRIGADE_API Communicator mpi_communicator(MPI_Comm comm, Timeout timeout = {});

}  // namespace brigade
