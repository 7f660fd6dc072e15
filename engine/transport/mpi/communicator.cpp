#include "transport/mpi/communicator.h"

#include <brigade/error.h>
#include <brigade/mpi.h>

#include <map>

#include "core/system.h"
#include "transport/group.h"
#include "transport/mpi/network.h"
#include "transport/mpi/store.h"
#include "transport/mpi/world.h"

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

// For each rank, how many before it have its host.
std::vector<std::string> local_ranks(std::span<const std::string> hosts) {
  std::map<std::string_view, int> seen;
  std::vector<std::string> answers;
  for (const std::string& host : hosts) answers.push_back(std::to_string(seen[host]++));
  return answers;
}

Communicator connect(MPI_Comm comm, Timeout timeout, bool with_store) {
  int rank = 0;
  MPI_Comm_rank(comm, &rank);
  auto group = std::make_shared<Group>(comm == MPI_COMM_WORLD ? "world" : "mpi", rank,
                                       world_ranks(comm), timeout);
  // Channels descend from our own duplicate, so the caller may free `comm`.
  const auto context = std::make_shared<mpi::Context>(comm, group->members);
  group->connect_mpi = context->connector();
  group->rendezvous = context->rendezvous(group->members);
  trace::Surroundings surroundings;
  if (with_store) surroundings.open_store = [&] { return mpi::open_world_store(group->members); };
  group->watch(surroundings);  // from here on, a rank that never comes to a call is diagnosed
  group->local_rank = std::stoi(group->rendezvous->consult(host_name() + boot_id(), local_ranks));
  return Communicator(group);
}

}  // namespace

Communicator mpi::world_communicator(Timeout timeout) {
  int level = MPI_THREAD_SINGLE;
  MPI_Query_thread(&level);
  return connect(MPI_COMM_WORLD, timeout, level == MPI_THREAD_MULTIPLE);
}

Communicator mpi_communicator(MPI_Comm comm, Timeout timeout) {
  if (!mpi::is_running()) {
    throw UsageError("mpi_communicator needs MPI to be running. Call MPI_Init_thread first.");
  }
  if (comm == MPI_COMM_NULL) throw UsageError("mpi_communicator was given MPI_COMM_NULL.");
  return connect(comm, timeout, false);
}

}  // namespace brigade
