// Simulated GPUs: one library that takes the place of CUDA's runtime and driver, NVML, NCCL and
// the launches of brigade's kernels. The C++ tests link it, and scripts/simulate-gpus preloads it.
// docs/reference/simulation.md has its rules. This header is how a test controls and observes it.
#pragma once

#include <nccl.h>

#include <cstddef>
#include <cstdint>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace brigade::simulation {

// How the collectives of different communicators share a GPU. Except side by side, a collective
// holds its GPU until its peers have come.
enum class Collectives : std::uint8_t { side_by_side, in_call_order, in_any_order };

// What is wrong with the machine.
struct Trouble {
  cudaError_t driver = cudaSuccess;
  int gpus = 8;
  std::size_t memory = std::numeric_limits<std::size_t>::max();  // the largest allocation
  int gpu_with_bad_arithmetic = -1;
  std::string bad_kernel = "sum";  // or "update" or "checksum", or NCCL's "ncclAllGather"
  int nccl_version = NCCL_VERSION_CODE;
  int nccl_rank = -1;  // the one that the next three apply to
  ncclResult_t call_result = ncclSuccess;
  ncclResult_t async_error = ncclSuccess;
  bool stuck = false;  // its collectives never start

  bool calls_block = false;    // a collective's call does not return, as behind a full queue
  bool nonblocking = false;    // as with NCCL_COMM_BLOCKING=0
  bool leaving_waits = false;  // a destroy or an abort returns once all ranks have begun theirs
  Collectives collectives = Collectives::side_by_side;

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

// A report of a race, a bad address or a deadlock ends a C++ test program. While one of these
// lives, the reports are kept in it instead.
class Reports {
 public:
  Reports();
  Reports(const Reports&) = delete;
  Reports& operator=(const Reports&) = delete;
  ~Reports();

  std::string text() const;  // a line for each
};

// How often the `failing_gpu` has called each function that can fail, since the trouble began.
using Calls = std::map<std::string, int>;
Calls calls();

// Of the latest communicator. Its netName stays valid until the next.
ncclConfig_t last_config();

// What has been asked of one GPU so far. tests/support/simulation.py has the same fields.
struct Counts {
  int waits = 0;  // queries of events aside
  int allocations = 0;
  int events = 0;
  int launches = 0;  // kernels, collectives, copies and fills
  int casts = 0;
  int collectives = 0;
  int communicators = 0;
  int connections = 0;
  int aborts = 0;
  int threads = 0;           // that have used it, NCCL's own included
  int blocking_streams = 0;  // which wait for the default stream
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

}  // namespace brigade::simulation
