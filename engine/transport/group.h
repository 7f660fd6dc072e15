// A group is a set of ranks, and the means to connect them. Each conversation between them is a
// Channel of the group (channel.h).
//
// The group lasts when its ranks change. regroup() starts a new **generation**, with other members,
// and ends every channel of the old one. Whoever had such a channel opens another.
//
// One thread at a time opens channels, or regroups. A bad rank, timeout or variable is a
// UsageError.
#pragma once

#include <brigade/communicator.h>

#include <cstdlib>
#include <functional>
#include <map>
#include <memory>
#include <set>

#include "core/environment.h"
#include "core/membership.h"
#include "core/rendezvous.h"
#include "device/device.h"
#include "trace/watch.h"
#include "transport/launch_order.h"
#include "transport/network.h"

namespace brigade {

class ArrayCollectives;
class Channel;

// What the user has configured for NCCL's communicators.
struct NcclSettings {
  std::map<std::string, int> numbers;  // by their names in torch's NCCLConfig
  std::string net_name;
};

// What the channels of one generation share. Any thread may use it.
class Generation {
 public:
  Generation(int number, std::chrono::milliseconds timeout, bool restores_weights)
      : number(number), timeout(timeout), restores_weights(restores_weights) {}

  void abort(const std::exception_ptr& error);
  void check() const { fault_.check(); }

  const int number;
  std::atomic<std::chrono::milliseconds> timeout;  // waits that are under way follow it too
  // The program restores its weights after any error. So a GPU's collective that fails after its
  // result was handed out need not end the process.
  std::atomic<bool> restores_weights;

 private:
  friend class Channel;

  Fault fault_;
  std::mutex mutex_;
  std::set<Channel*> channels_;
};

// Whoever knows the launcher fills it in. A copy stays in the generation that it was made in.
struct Group {
  // Opens a new conversation between the members in `part`, numbered in that order. Collective
  // over the whole group: each member names the part that it belongs to.
  using Connect = std::function<std::unique_ptr<Network>(Group&, std::span<const int> part)>;

  // Reads the environment. `global_ranks` lists the members.
  Group(std::string name, int rank, std::vector<int> global_ranks, Timeout timeout);

  // The one way to abort a group. Every channel fails, and so does every other wait of the members.
  // Any thread may call it, except during regroup().
  void abort() const { generation->abort(abort_error()); }
  std::exception_ptr abort_error() const;
  // Starts the next generation, and makes no call to a peer. The caller then gives the group a new
  // rendezvous, as it gave the first. Channels that are still open are aborted.
  void regroup(int rank, std::vector<int> global_ranks);

  // The same members, but an abort does not end their waits. For what must outlast one, such as an
  // optimizer's state.
  Membership past_abort(Membership some) const;

  // Puts the group under the rank's watchdog, unless it is there already. Collective, and it needs
  // the rendezvous.
  void watch(const trace::Surroundings& surroundings = {});
  // Does so with no meeting, for some members of a group that is watched already.
  void watch_within(const Group& parent);
  // Connects by MPI or by Gloo, as BRIGADE_TRANSPORT and the launcher allow.
  std::unique_ptr<Network> open_network(std::span<const int> part);

  Environment environment;
  std::shared_ptr<Generation> generation;
  Membership members;
  std::shared_ptr<Rendezvous> rendezvous;
  std::function<void()> interrupt;  // the program's own way to end a wait, such as Ctrl-C
  Connect connect_mpi;              // empty unless the job runs under MPI
  Connect connect_gloo;             // empty outside PyTorch
  std::string host;                 // stands in for the machine's name, unless it is empty
  int local_rank = 0;               // for Communicator::local_rank()
  // How many threads this rank computes with. Cores beyond those are spare.
  int compute_threads = 1;
  GpuAllocator gpu_allocator;
  NcclSettings nccl_settings;
  // Groups that stand for the same group of a framework share one.
  std::shared_ptr<LaunchOrder> launch_order = std::make_shared<LaunchOrder>();
  // Ends the process, when a GPU is left with work that must not run or cannot be stopped: see
  // nccl/wire.h. Tests replace it.
  std::function<void()> on_broken_gradients = [] { std::_Exit(EXIT_FAILURE); };

  // The size of the pieces that the shm transport works in: small enough to stay in the cache
  // between one rank's copy and another's sum.
  std::size_t chunk_bytes = 128 << 10;
  // The most that a transport holds of one step of a collective.
  std::size_t scratch_bytes = 16 << 20;

  // Null unless a Communicator has the group. It uses the members above, so it comes last.
  std::shared_ptr<ArrayCollectives> collectives;
};

// 0, 1, ..., size - 1.
std::vector<int> first_ranks(int size);

}  // namespace brigade
