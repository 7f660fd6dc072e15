// The GPUs of one process: their streams, and who runs the work on them.
//
// A stream is a queue of closures, and nothing runs as it is queued. A thread that waits for a GPU
// runs the streams itself, in a shuffled order that lets one stream get as far ahead of the others
// as its waits allow. In a whole run, a thread of the machine's also runs what has lagged for a
// moment. All of it happens under one lock.
#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <random>
#include <utility>

#include "simulation/memory.h"
#include "simulation/settings.h"
#include "simulation/simulation.h"

namespace brigade::simulation {

using Clock = std::chrono::steady_clock;

// Does its work and returns true, or returns false because it must wait.
using Work = std::function<bool()>;

struct Task {
  Work work;
  const char* name = nullptr;  // null for a record or a wait, which is no kernel
  std::vector<Access> accesses{};
  Clock::time_point due{};
  std::uint64_t serial = 0;  // in the order of the host's calls
  bool started = false;
};

// A place in a stream.
struct Point {
  bool passed = false;
  int polls = 0;
  Clock::time_point time{};
  VectorClock clock{};
  CUgraph_st* graph = nullptr;  // the capture that it is part of
};

}  // namespace brigade::simulation

// The work that was captured, in the order of the calls.
struct CUgraph_st {
  std::vector<brigade::simulation::Task> tasks;
  unsigned long long id = 0;
};

struct CUstream_st {
  int gpu = 0;
  int number = 0;  // among its GPU's streams. The default stream is 0.
  int priority = 0;
  bool blocking = false;  // it waits for the default stream, and the default stream for it
  bool destroyed = false;
  std::optional<std::size_t> lane{};  // in the clocks, once it has had work
  brigade::simulation::VectorClock clock{};
  std::deque<brigade::simulation::Task> queue{};
  std::chrono::microseconds lag{};
  CUgraph_st* graph = nullptr;  // while it is being captured
};

namespace brigade::simulation {

struct Gpu {
  Counts counts;
  CUstream_st* default_stream = nullptr;
  int streams_made = 0;
};

// What CUDA keeps for each thread.
struct Thread {
  int gpu = -1;  // it has no context
  bool counted = false;
  cudaError_t last_error = cudaSuccess;
  bool rehearsing = false;  // launches, copies and fills do nothing: see torch/operators.cpp
};
Thread& this_thread();

// Thrown through a rehearsal that needs a result, or a library that is not simulated.
struct CannotRehearse {};

// Notes an error for cudaGetLastError, and returns it.
cudaError_t noted(cudaError_t status);

class Machine {
 public:
  const Settings settings;
  Trouble trouble;
  int troubles_ended = 0;
  int frozen = 0;
  int live_objects = 0;
  Calls calls;
  ncclConfig_t last_config{};
  std::string last_net_name;

  std::minstd_rand random{settings.seed};
  Memory memory;
  std::map<int, Gpu> gpus;
  std::set<int> contexts;
  std::list<CUstream_st> streams;
  VectorClock host;                  // the work that the host has seen to be over
  cudaError_t sticky = cudaSuccess;  // as after an assertion in a kernel

  int gpu_count() const;
  // The calling thread's GPU. One that has chosen none gets GPU 0, and a context there.
  int gpu();
  Counts& counts();
  // Whether this call is one that Trouble wants to fail.
  bool fails(const char* function);

  CUstream_st& make_stream(int gpu);
  // The null stream is the current GPU's own.
  CUstream_st& stream(cudaStream_t handle);
  // Checks the task's accesses, and queues it.
  void push(CUstream_st& stream, Task task);
  std::shared_ptr<Point> record(CUstream_st& stream);
  void wait_for(CUstream_st& stream, const std::shared_ptr<Point>& point);
  // Works until `goal` holds or all streams wait, and says which.
  bool run_until(const std::function<bool()>& goal);

 private:
  friend class Locked;

  void follow_blocking_streams(CUstream_st& stream);
  void append(CUstream_st& stream, Task task);
  std::size_t take_lane();
  // Runs the stream's first task, if that is due by `now` and need not wait.
  bool step(CUstream_st& stream, Clock::time_point now);
  bool is_behind_in_hardware(const CUstream_st& stream) const;
  bool run_due(const std::function<bool()>& goal, Clock::time_point now);
  void start_player();

  std::mutex mutex_;
  std::condition_variable has_work_;
  std::vector<CUstream_st*> busy_;
  std::size_t lanes_ = 0;
  std::uint64_t serial_ = 0;
  bool playing_ = false;
  bool exiting_ = false;
};

// Holds the machine's lock for one call.
class Locked {
 public:
  Locked();
  // For questions about the cards, whose answers are fixed in a whole run, so that it takes no lock
  // there. Libraries ask them under the loader's lock, for which a running kernel may be waiting.
  explicit Locked(std::defer_lock_t /*in_a_whole_run*/);
  Machine* operator->() const { return &machine_; }
  Machine& operator*() const { return machine_; }

  // Why this process cannot use CUDA, if it cannot. A forked child gets no lock, and must return.
  cudaError_t refusal() const;
  // Each blocks the calling thread, and returns the sticky error.
  cudaError_t wait(const std::shared_ptr<Point>& point);
  cudaError_t drain(int gpu);
  // Blocks until `goal` holds, for which it runs the GPUs only if they are `needed`. Returns false
  // if the trouble ends first.
  bool wait_for_peers(const std::function<bool()>& goal, bool needed = false);

 private:
  void pause(int& times);

  Machine& machine_;
  std::unique_lock<std::mutex> lock_;
};

// A kernel, a copy or a fill that is about to be queued.
class Launch {
 public:
  Launch(Locked& machine, const char* name) : machine_(machine), task_{{}, name} {}

  // Each declares an access, and returns the address at which the work finds those bytes.
  template <class T>
  T* reads(T* data, std::size_t bytes) {
    return static_cast<T*>(touch(data, bytes, false));
  }
  template <class T>
  T* writes(T* data, std::size_t bytes) {
    return static_cast<T*>(touch(data, bytes, true));
  }
  void* touch(const void* data, std::size_t bytes, bool writes);

  // Refuses a stream of another GPU than the current one. Trouble knows the launch as `function`.
  cudaError_t queue(cudaStream_t stream, Work work, const char* function = "kernels");
  // For NCCL, which minds neither.
  void queue_on(CUstream_st& stream, Work work);

 private:
  Locked& machine_;
  Task task_;
};

}  // namespace brigade::simulation

// How each of the runtime's functions begins.
#define SIMULATION_ENTER(machine, ...)                 \
  brigade::simulation::Locked machine{__VA_ARGS__};    \
  if (const cudaError_t refusal = machine.refusal()) { \
    return brigade::simulation::noted(refusal);        \
  }                                                    \
  if (machine->fails(__func__)) return brigade::simulation::noted(cudaErrorUnknown)
