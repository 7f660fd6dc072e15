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
  // Its place among this communicator's ranks on its host, as for choosing a GPU.
  int local_rank() const;

  // Every rank makes these calls in the same order, from one thread at a time. If the ranks' calls,
  // counts, types, roots or kinds of device differ, all throw a MismatchError before any data
  // moves.
  //
  // Each waits until all ranks have called it. In host memory the result is there on return. On a
  // GPU the work is queued on `stream`, and is refused from a reducer's first ready() of a GPU
  // tensor until its finish(). A rank's buffers are all on one GPU, or on the host.

  // Gives every rank the values of `root`.
  void broadcast(Buffer data, int root = 0, Stream stream = nullptr) const;
  // In place, and with the same bits on every rank. 16-bit values are added in fp32. Integers wrap
  // around, and have no mean. On the host a NaN wins a minimum or maximum; NCCL may pass it over.
  void allreduce(Buffer data, Reduce reduce = Reduce::sum, Stream stream = nullptr) const;
  // `all` gets each rank's `mine`, in rank order. `mine` is this rank's part of it, or lies apart.
  void allgather(Buffer mine, Buffer all, Stream stream = nullptr) const;
  // Also waits until the GPUs have done the calls above.
  void barrier() const;

 private:
  friend class Reducer;
  std::shared_ptr<Group> group_;
};

// Joins the job, and returns all its ranks. Collective the first time; later calls return the same.
//
// Under a launcher it starts MPI, and finalises it when the process exits with status 0. If the
// program has started MPI, it uses that, and leaves the end to the program. With neither, the job
// is this one rank. One of several ranks that cannot join the others throws a UsageError.
BRIGADE_API Communicator init(Timeout timeout = {});

}  // namespace brigade
