// The state that the parts of the fake share.
#pragma once

#include <deque>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <random>

#include "cuda/fake.h"

// Does its work and returns true, or returns false because it must wait.
using Work = std::function<bool()>;

struct CUstream_st {
  int gpu = 0;
  std::deque<Work> queue{};
};

namespace brigade::fake {

struct Machine {
  std::mutex mutex;
  Trouble trouble;
  std::string folder;  // where processes meet; empty if ranks are threads
  int frozen = 0;
  int live_objects = 0;
  std::minstd_rand random{1};
  std::list<CUstream_st> streams;
  std::map<int, CUstream_st> default_streams;
  std::map<const char*, std::pair<std::size_t, int>> allocations;  // their sizes and GPUs

  std::map<int, Counts> counts_by_gpu;
  std::set<int> contexts;
  ncclConfig_t last_config{};
  std::string last_net_name;
  int troubles_ended = 0;
  Calls calls;
  std::map<int, std::deque<const void*>> collectives;  // each GPU's unfinished ones, as called
  std::map<int, const void*> running;                  // with Trouble::one_collective

  // The calling thread's. One that has chosen none gets GPU 0, and a context there.
  int gpu();
  Counts& counts();
  // Whether this call is one that Trouble wants to fail.
  bool fails(const std::string& function);
  // The null stream is the current GPU's own.
  CUstream_st& stream(cudaStream_t handle);
  // Refuses a stream of another GPU than the current one, as launches do.
  cudaError_t enqueue(cudaStream_t handle, Work work);
  // The same for a kernel, a copy or a fill, which is counted and may fail.
  cudaError_t launch(const std::string& function, cudaStream_t handle, Work work);
  // Works until `goal` holds or all streams wait, and says which.
  bool run_until(const std::function<bool()>& goal);
};

// Holds the machine's lock for one call.
class Locked {
 public:
  Locked();
  Machine* operator->() const { return &machine_; }
  // Blocks the calling thread until `goal` holds.
  void wait(const std::function<bool()>& goal);
  // The same, but the GPUs do no work. Returns false if the trouble ends first.
  bool wait_for_peers(const std::function<bool()>& goal);

 private:
  Machine& machine_;
  std::unique_lock<std::mutex> lock_;
};

}  // namespace brigade::fake
