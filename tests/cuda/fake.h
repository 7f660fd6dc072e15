// A machine with eight GPUs, made of queues. Linked into a test program, it takes the place of the
// CUDA runtime, NCCL and the kernels' launches, under the engine's real code.
//
// Nothing runs when it is queued. Streams move only when the host asks about them, and then in a
// seeded order that lets one stream run as far ahead of the others as its waits allow. So a missing
// wait corrupts data. Memory starts as junk, and kernels are their own threads' code, in loops.
#pragma once

#include <nccl.h>

#include <cstddef>
#include <limits>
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
};

// Sets the trouble for as long as it lives.
class Troubled {
 public:
  explicit Troubled(const Trouble& trouble);
  Troubled(const Troubled&) = delete;
  Troubled& operator=(const Troubled&) = delete;
  ~Troubled();
};

// From now on each rank is a process with one communicator, and they meet in files under `folder`.
void span_processes(const std::string& folder);

// What the calling thread has done so far.
struct Counts {
  int waits = 0;  // queries of events aside
  int allocations = 0;
  int events = 0;
  int casts = 0;
  int collectives = 0;
  int aborts = 0;
};
Counts counts();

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
