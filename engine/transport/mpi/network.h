// A Network on MPI. Each is for one thread at a time, and an MPI call that fails is a PeerError.
#pragma once

#include <mpi.h>

#include <memory>

#include "core/membership.h"
#include "transport/network.h"

namespace brigade::mpi {

// A conversation on a duplicate of `comm`, whose ranks are `members`. Collective, with a deadline.
std::unique_ptr<Network> open_network(MPI_Comm comm, const Membership& members);

// The same for `members` alone, whose ranks in `parent` are `places`. It has no deadline, so they
// should have met just before.
std::unique_ptr<Network> open_part(MPI_Comm parent, std::span<const int> places,
                                   const Membership& members);

// That duplicate. It lives as long as the network.
MPI_Comm communicator_of(const Network& network);

// Throws unless MPI may be called from the staged transport's thread.
void require_threads();

}  // namespace brigade::mpi
