// The ranks that train together: how they find each other, and their collectives.
#pragma once

#include <brigade/buffer.h>
#include <brigade/types.h>

#include <chrono>
#include <memory>
#include <optional>
#include <string>

namespace brigade {

struct Group;

// A key-value store that every rank reaches. It is used only while the ranks connect: as a
// reducer is made, and in a communicator's first collective.
class BRIGADE_API Store {
 public:
  virtual ~Store() = default;
  virtual void set(const std::string& key, const std::string& value) = 0;
  // The value, or nothing if no rank has set it yet. It must not wait.
  virtual std::optional<std::string> get(const std::string& key) = 0;
};

// How long to wait for a peer. Without a value: BRIGADE_TIMEOUT, or else 30 minutes.
using Timeout = std::optional<std::chrono::milliseconds>;

// A cheap handle: copies share one group. init() gives the job's, and <brigade/mpi.h> makes one
// from an MPI_Comm.
class BRIGADE_API Communicator {
 public:
  // For ranks on one host. Give each communicator a store, or a key prefix, of its own. Keys that
  // an earlier run has left there do no harm.
  Communicator(std::shared_ptr<Store> store, int rank, int size, Timeout timeout = {});
  explicit Communicator(std::shared_ptr<Group> group);  // for brigade's own use

  int rank() const;
  int size() const;
  // This rank's place among the communicator's ranks on its host, as for choosing a GPU.
  int local_rank() const;

  // Every rank makes these calls in the same order, from one thread at a time. If the ranks' calls,
  // counts, types, roots or kinds of device differ, all throw a MismatchError before any data
  // moves.
  //
  // A call waits until all ranks have made it. In host memory the result is there on return. On a
  // GPU the work is queued on `stream`, and the call is refused between a reducer's first ready()
  // of a GPU tensor and that reducer's finish(). A rank's buffers are all on one GPU, or on the
  // host.

  // Gives every rank the values of `root`.
  void broadcast(Buffer data, int root = 0, Stream stream = nullptr) const;
  // In place, and with the same bits on every rank. 16-bit values are added in fp32. Integers wrap
  // around, and have no mean. On the host a NaN wins a minimum or maximum; NCCL may skip a NaN.
  void allreduce(Buffer data, Reduce reduce = Reduce::sum, Stream stream = nullptr) const;
  // `all` gets each rank's `mine`, in rank order. `mine` is either this rank's part of `all`, or
  // does not overlap `all`.
  void allgather(Buffer mine, Buffer all, Stream stream = nullptr) const;
  // Also waits until the GPUs have done the calls above.
  void barrier() const;

 private:
  friend class Reducer;
  std::shared_ptr<Group> group_;
};

// Joins the job, and returns a communicator of all its ranks. The first call is collective, and
// later calls return the same communicator.
//
// Under a launcher init() starts MPI, and finalises MPI when the process exits with status 0. If
// the program has started MPI itself, the program also finalises it. With no launcher and no MPI,
// the job is this one rank. A rank of a larger job that cannot join the others throws a UsageError.
BRIGADE_API Communicator init(Timeout timeout = {});

}  // namespace brigade
