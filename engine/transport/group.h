// One thread at a time makes channels of a group. A bad rank, timeout or variable is a UsageError.
#pragma once

#include <brigade/communicator.h>

#include <cstdlib>
#include <functional>
#include <map>
#include <memory>

#include "core/environment.h"
#include "core/membership.h"
#include "core/rendezvous.h"
#include "device/device.h"
#include "trace/watch.h"
#include "transport/launch_order.h"
#include "transport/network.h"

namespace brigade {

class ArrayCollectives;

// What the user has configured for NCCL's communicators.
struct NcclSettings {
  std::map<std::string, int> numbers;  // by their names in torch's NCCLConfig
  std::string net_name;
};

// What a program may do, from any thread, to groups that are in use.
struct GroupControls {
  std::atomic<std::chrono::milliseconds> timeout;
  Fault abort;  // a long wait ends with this
};

// A set of ranks and the means to connect them. Whoever knows the launcher fills it in.
struct Group {
  // Opens a new conversation between the members in `part`, numbered in that order. Collective
  // over the whole group: each member names the part that it belongs to.
  using Connect = std::function<std::unique_ptr<Network>(Group&, std::span<const int> part)>;

  // Reads the environment. `global_ranks` lists the members.
  Group(std::string name, int rank, std::vector<int> global_ranks, Timeout timeout);

  // Puts the group under the rank's watchdog, unless it is there already. Collective, and it needs
  // the rendezvous.
  void watch(const trace::Surroundings& surroundings = {});

  // The same with no meeting, for some members of a group that is watched already.
  void watch_within(const Group& parent);
  // The channels that are made from now on obey `controls`, whose timeout becomes this group's.
  void follow(const std::shared_ptr<GroupControls>& controls);
  // Connects by MPI or by Gloo, as BRIGADE_TRANSPORT and the launcher allow.
  std::unique_ptr<Network> open_network(std::span<const int> part);

  Environment environment;
  Membership members;
  std::shared_ptr<Rendezvous> rendezvous;
  Connect connect_mpi;   // empty unless the job runs under MPI
  Connect connect_gloo;  // empty outside PyTorch
  std::string host;      // stands in for the machine's name, unless it is empty
  int local_rank = 0;    // for Communicator::local_rank()
  // How many threads this rank computes with. Cores beyond those are spare.
  int compute_threads = 1;
  GpuAllocator gpu_allocator;
  NcclSettings nccl_settings;
  // Groups that stand for the same group of a framework share one.
  std::shared_ptr<LaunchOrder> launch_order = std::make_shared<LaunchOrder>();
  // Called when a GPU's collective is given up on after its result was handed out. Kernels that are
  // queued will then spoil the weights, and the program would not know before it saved them.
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
