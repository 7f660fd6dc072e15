// A Network on MPI. Each is for one thread at a time, and an MPI call that fails is a PeerError.
#pragma once

#include <mpi.h>

#include <atomic>
#include <memory>
#include <mutex>

#include "transport/group.h"

namespace brigade::mpi {

// Every channel has a thread. None of our calls waits, so one lock makes MPI_THREAD_SERIALIZED do.
std::unique_lock<std::mutex> enter_mpi();
// Takes what a call returned.
void check(int code);

// brigade's own duplicate of a communicator. Any number of networks share it, each with tags of its
// own, so that opening one makes no call that waits. Any thread may use it.
class Context : public std::enable_shared_from_this<Context> {
 public:
  // Collective over `parent`, whose ranks are `members`. It has a deadline.
  Context(MPI_Comm parent, const Membership& members);
  ~Context();

  // Between all those members. Call it once.
  std::unique_ptr<Rendezvous> rendezvous(const Membership& members);
  // For any group of them.
  Group::Connect connector();
  MPI_Comm comm() const { return comm_; }

 private:
  std::unique_ptr<Network> open_network(Group& group, std::span<const int> part);

  MPI_Comm comm_ = MPI_COMM_NULL;
  int rank_ = 0;
  int most_conversations_ = 0;
  std::atomic<int> conversations_{0};
};

}  // namespace brigade::mpi
