#include <brigade/error.h>
#include <brigade/mpi.h>

#include "transport/group.h"
#include "transport/mpi/network.h"

namespace brigade {
namespace {

// Ranks in MPI_COMM_WORLD, which are the ones that mpirun prints.
std::vector<int> world_ranks(MPI_Comm comm) {
  MPI_Group members{};
  MPI_Group world{};
  MPI_Comm_group(comm, &members);
  MPI_Comm_group(MPI_COMM_WORLD, &world);
  int size = 0;
  MPI_Group_size(members, &size);
  std::vector<int> ranks(size);
  MPI_Group_translate_ranks(members, size, first_ranks(size).data(), world, ranks.data());
  MPI_Group_free(&members);
  MPI_Group_free(&world);
  return ranks;
}

}  // namespace

Communicator mpi_communicator(MPI_Comm comm, Timeout timeout) {
  int started = 0;
  int ended = 0;
  MPI_Initialized(&started);
  MPI_Finalized(&ended);
  if (started == 0 || ended != 0) {
    throw UsageError("mpi_communicator needs MPI to be running. Call MPI_Init_thread first.");
  }
  if (comm == MPI_COMM_NULL) throw UsageError("mpi_communicator was given MPI_COMM_NULL.");

  int rank = 0;
  MPI_Comm_rank(comm, &rank);
  auto group = std::make_shared<Group>(comm == MPI_COMM_WORLD ? "world" : "mpi", rank,
                                       world_ranks(comm), timeout);
  // Channels descend from our own duplicate, so the caller may free `comm`.
  const auto context = std::make_shared<mpi::Context>(comm, group->members);
  group->connect_mpi = context->connector();
  group->rendezvous = context->rendezvous(group->members);
  return Communicator(group);
}

}  // namespace brigade
