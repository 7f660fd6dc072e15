// Starts and ends MPI for a job, in C++ and in Python alike. It is for one thread at a time.
#pragma once

#include <optional>
#include <string>

#include "core/membership.h"

namespace brigade::mpi {

std::string library_path();
// Its first line, such as "Open MPI v4.1.4, package: ...". MPI need not be running.
std::string library_version();

// Whether it has been started, and not yet finalised.
bool is_running();

// What errors say of the function that joins.
struct Caller {
  const char* name;
  const char* without_mpi;  // what to do if the launcher tells no size, and MPI finds no peers
};

// Returns the size of MPI_COMM_WORLD. Collective, with the deadline of `members`.
//
// It starts MPI, unless something else has, and then finalises it as the process exits with status
// 0. It throws a UsageError unless MPI sees the rank that `members` has from the launcher, and the
// size, if the launcher has told that.
int join_world(const Membership& members, std::optional<int> told_size, const Caller& caller);

}  // namespace brigade::mpi
