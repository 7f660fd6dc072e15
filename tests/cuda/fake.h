// A machine with eight GPUs, made of queues. Linked into a test program, it takes the place of the
// CUDA runtime, NCCL and the kernels' launches, under the engine's real code.
//
// Nothing runs when it is queued. Streams move only when the host asks about them, and then in a
// seeded order that lets one stream run as far ahead of the others as its waits allow. So a missing
// wait corrupts data. Memory starts as junk, and kernels are their own threads' code, in loops.
//
// It also blocks where the real ones do. cudaFree waits for the whole GPU. A communicator waits for
// all ranks as it starts, and as it connects an algorithm, which it does at the first call of a
// size.
#pragma once

#include <nccl.h>

#include <cstddef>
#include <limits>
#include <map>
#include <memory>
#include <set>
#include <string>

namespace brigade::fake {

// What is wrong with the machine.
struct Trouble {
  cudaError_t driver = cudaSuccess;
  int gpus = 8;
  std::size_t memory = std::numeric_limits<std::size_t>::max();  // the largest allocation
  int gpu_with_bad_arithmetic = -1;
  int nccl_version = NCCL_VERSION_CODE;
  int nccl_rank = -1;  // the one that the next three apply to
  ncclResult_t call_result = ncclSuccess;
  ncclResult_t async_error = ncclSuccess;
  bool stuck = false;  // its collectives never start

  bool calls_block = false;    // a collective's call does not return, as behind a full queue
  bool nonblocking = false;    // as with NCCL_COMM_BLOCKING=0
  bool leaving_waits = false;  // a destroy or an abort returns once all ranks have begun theirs
  // A GPU has room for one collective, which holds it until its peers have come. With the second,
  // collectives start in the order of their calls, as with NCCL_LAUNCH_ORDER_IMPLICIT=1.
  bool one_collective = false;
  bool implicit_order = false;

  // That GPU's calls of that function fail, from the one with this number on. The first is 1.
  int failing_gpu = -1;
  int failing_call = 0;
  std::string failing_function{};
};

// Sets the trouble for as long as it lives. As it ends, the calls that wait for a peer give up.
class Troubled {
 public:
  explicit Troubled(const Trouble& trouble);
  Troubled(const Troubled&) = delete;
  Troubled& operator=(const Troubled&) = delete;
  ~Troubled();
};

// From now on each rank is a process with one communicator, and they meet in files under `folder`.
void span_processes(const std::string& folder);

// How often the `failing_gpu` has called each function that can fail, since the trouble began.
using Calls = std::map<std::string, int>;
Calls calls();

// Of the latest communicator. Its netName stays valid until the next.
ncclConfig_t last_config();

// What has been asked of one GPU so far.
struct Counts {
  int waits = 0;  // queries of events aside
  int allocations = 0;
  int events = 0;
  int launches = 0;  // kernels, collectives, copies and fills
  int casts = 0;
  int collectives = 0;
  int connections = 0;
  int aborts = 0;
  int threads = 0;  // that have used it, NCCL's own included
  std::size_t bytes = 0;
  std::size_t peak_bytes = 0;
};
Counts counts(int gpu);
void reset_peak(int gpu);

// The GPUs that have got a context since the last call.
std::set<int> take_contexts();

// Keeps a stream busy until the result is dropped, as a collective does whose peer never comes.
std::shared_ptr<void> occupy(cudaStream_t stream);

// Allocations, streams, events and communicators that have not been freed.
int live_objects();

// While it lives, the GPUs do no work unless a thread blocks on them.
class Frozen {
 public:
  Frozen();
  Frozen(const Frozen&) = delete;
  Frozen& operator=(const Frozen&) = delete;
  ~Frozen();
};

}  // namespace brigade::fake
