#include "simulation/machine.h"

#include <pthread.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <thread>

#include "simulation/report.h"

namespace brigade::simulation {
namespace {

using namespace std::chrono_literals;

constexpr auto longest_lag = 4000us;

bool forked = false;  // as with the real driver, a child of a process that used CUDA cannot

Machine& the_machine() {
  static auto* instance = [] {  // a thread that the engine gave up on may outlive main
    pthread_atfork(nullptr, nullptr, [] { forked = true; });
    return new Machine;
  }();
  return *instance;
}

// Trouble fails calls that make or queue something. Those that free or wait have no way to recover.
bool can_fail(std::string_view function) {
  constexpr std::array spared{"Free", "Destroy", "Synchronize", "SetDevice", "Elapsed", "Count"};
  const auto names = [&](const char* word) { return function.find(word) != function.npos; };
  return function != "cudaGetDevice" && std::ranges::none_of(spared, names);
}

}  // namespace

Thread& this_thread() {
  thread_local Thread thread;
  return thread;
}

cudaError_t noted(cudaError_t status) {
  if (status != cudaSuccess) this_thread().last_error = status;
  return status;
}

int Machine::gpu_count() const {
  return settings.whole_run ? static_cast<int>(settings.visible.size()) : trouble.gpus;
}

int Machine::gpu() {
  int& gpu = this_thread().gpu;
  if (gpu < 0) contexts.insert(gpu = 0);
  return gpu;
}

Counts& Machine::counts() {
  Counts& counts = gpus[gpu()].counts;
  if (!std::exchange(this_thread().counted, true)) ++counts.threads;
  return counts;
}

bool Machine::fails(const char* function) {
  const int gpu = this_thread().gpu;
  if (gpu < 0 || gpu != trouble.failing_gpu || !can_fail(function)) return false;
  return ++calls[function] >= trouble.failing_call && function == trouble.failing_function;
}

CUstream_st& Machine::make_stream(int gpu) {
  return streams.emplace_back(CUstream_st{gpu, ++gpus[gpu].streams_made});
}

CUstream_st& Machine::stream(cudaStream_t handle) {
  const int current = gpu();
  if (handle != nullptr && handle != cudaStreamLegacy && handle != cudaStreamPerThread) {
    return *handle;
  }
  CUstream_st*& own = gpus[current].default_stream;
  if (own == nullptr) own = &streams.emplace_back(CUstream_st{current});
  return *own;
}

// Clocks stay short, since a stream that is gone and whose work is over leaves its lane to another.
std::size_t Machine::take_lane() {
  const auto gone = std::ranges::find_if(streams, [&](const CUstream_st& stream) {
    return stream.destroyed && stream.queue.empty() &&
           host.covers({*stream.lane, stream.clock.of(*stream.lane)});
  });
  if (gone == streams.end()) return lanes_++;
  const std::size_t lane = *gone->lane;
  std::erase(busy_, &*gone);
  streams.erase(gone);
  return lane;
}

void Machine::push(CUstream_st& stream, Task task) {
  if (stream.graph != nullptr) return stream.graph->tasks.push_back(std::move(task));
  if (task.name != nullptr) follow_blocking_streams(stream);
  if (!stream.lane) stream.lane = take_lane();
  stream.clock.join(host);
  const Actor actor{task.name, stream.gpu, stream.number, stream.clock.advance(*stream.lane)};
  for (const Access& access : task.accesses) {
    if (!memory.check_address(access, actor, std::strstr(task.name, "cudaMemcpy") != nullptr)) {
      if (settings.whole_run) sticky = cudaErrorIllegalAddress;
      return;
    }
    memory.check_freed(access, actor);
    Memory::check_order(access, actor, stream.clock, host);
  }
  if (task.name == nullptr || sticky == cudaSuccess) append(stream, std::move(task));
}

void Machine::follow_blocking_streams(CUstream_st& stream) {
  if (stream.number != 0 ? !stream.blocking : gpus[stream.gpu].counts.blocking_streams == 0) return;
  for (CUstream_st& other : streams) {
    if (other.gpu != stream.gpu || !other.lane || other.graph != nullptr) continue;
    if (stream.number == 0 ? other.blocking : other.number == 0) wait_for(stream, record(other));
  }
}

void Machine::append(CUstream_st& stream, Task task) {
  if (stream.queue.empty()) {
    stream.lag = longest_lag * static_cast<int>(1 + random() % 4) / 4;
    if (std::ranges::find(busy_, &stream) == busy_.end()) busy_.push_back(&stream);
    if (settings.whole_run && !std::exchange(playing_, true)) start_player();
    if (busy_.size() == 1) has_work_.notify_one();
  }
  task.due = Clock::now() + stream.lag;
  task.serial = ++serial_;
  stream.queue.push_back(std::move(task));
}

std::shared_ptr<Point> Machine::record(CUstream_st& stream) {
  auto point = std::make_shared<Point>();
  point->graph = stream.graph;
  if (point->graph != nullptr) return point;
  push(stream, {[point] {
         point->time = Clock::now();
         return point->passed = true;
       }});
  point->clock = stream.clock;
  return point;
}

void Machine::wait_for(CUstream_st& stream, const std::shared_ptr<Point>& point) {
  if (point->graph != nullptr) {  // it joins the capture
    stream.graph = point->graph;
    return;
  }
  stream.clock.join(point->clock);
  if (!point->passed) push(stream, {[point] { return point->passed; }});
}

// A hardware queue starts its streams' work in the order of the calls. Kernels that have started
// are out of the way, but a wait, or work behind an unfinished kernel, holds up all that follows.
bool Machine::is_behind_in_hardware(const CUstream_st& stream) const {
  const unsigned queues = settings.hardware_queues;
  const Task& first = stream.queue.front();
  if (queues == 0 || first.started) return false;
  return std::ranges::any_of(busy_, [&](const CUstream_st* other) {
    if (other->gpu != stream.gpu || other->number % queues != stream.number % queues) return false;
    const auto waiting = std::ranges::find(other->queue, false, &Task::started);
    return waiting != other->queue.end() && waiting->serial < first.serial;
  });
}

bool Machine::step(CUstream_st& stream, Clock::time_point now) {
  if (stream.queue.empty() || stream.queue.front().due > now) return false;
  if (is_behind_in_hardware(stream)) return false;
  Task& task = stream.queue.front();
  task.started = task.name != nullptr;
  try {
    if (!task.work()) return false;
  } catch (const std::exception& error) {
    report("failed kernel", words(task.name, ": ", std::string(error.what()).substr(0, 400)));
    sticky = cudaErrorAssert;
  }
  stream.queue.pop_front();
  return true;
}

bool Machine::run_due(const std::function<bool()>& goal, Clock::time_point now) {
  std::erase_if(busy_, [](const CUstream_st* stream) { return stream->queue.empty(); });
  std::shuffle(busy_.begin(), busy_.end(), random);
  const auto moves = [&](CUstream_st* stream) { return step(*stream, now); };
  while (!goal()) {
    if (exiting_ || std::ranges::none_of(busy_, moves)) return false;
  }
  return true;
}

bool Machine::run_until(const std::function<bool()>& goal) {
  return run_due(goal, Clock::time_point::max());
}

void Machine::start_player() {
  // Work must not run into the destructors of libtorch.
  std::atexit([] {
    if (!forked) Locked()->exiting_ = true;
  });
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  sigdelset(&all, SIGSEGV);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  std::thread([this] {
    pthread_setname_np(pthread_self(), "simulated-gpus");
    for (std::unique_lock lock(mutex_); !exiting_;) {
      run_due([] { return false; }, Clock::now());
      has_work_.wait(lock, [&] { return !busy_.empty(); });
      has_work_.wait_for(lock, longest_lag / 4, [] { return false; });
    }
  }).detach();
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

Locked::Locked() : machine_(the_machine()), lock_(machine_.mutex_, std::defer_lock) {
  if (!forked) lock_.lock();
}

Locked::Locked(std::defer_lock_t in_a_whole_run)
    : machine_(the_machine()), lock_(machine_.mutex_, in_a_whole_run) {
  if (!forked && !machine_.settings.whole_run) lock_.lock();
}

cudaError_t Locked::refusal() const {
  if (forked) return cudaErrorInitializationError;
  if (machine_.exiting_) return cudaErrorCudartUnloading;
  if (machine_.trouble.driver != cudaSuccess) return machine_.trouble.driver;
  return machine_.gpu_count() == 0 ? cudaErrorNoDevice : cudaSuccess;
}

void Locked::pause(int& times) {
  lock_.unlock();
  std::this_thread::sleep_for(std::min<std::chrono::microseconds>(20us * ++times, 1ms));
  lock_.lock();
}

cudaError_t Locked::wait(const std::shared_ptr<Point>& point) {
  if (point->graph != nullptr) return noted(cudaErrorStreamCaptureUnsupported);
  const auto over = [&] { return point->passed || machine_.exiting_; };
  for (int times = 0; !machine_.run_until(over);) pause(times);
  machine_.host.join(point->clock);
  return noted(machine_.sticky);
}

cudaError_t Locked::drain(int gpu) {
  std::vector<std::shared_ptr<Point>> ends;
  for (CUstream_st& stream : machine_.streams) {
    if (stream.gpu != gpu || stream.graph != nullptr) continue;
    if (stream.queue.empty()) {
      machine_.host.join(stream.clock);
    } else {
      ends.push_back(machine_.record(stream));
    }
  }
  for (const auto& end : ends) wait(end);
  return noted(machine_.sticky);
}

bool Locked::wait_for_peers(const std::function<bool()>& goal, bool needed) {
  const int ended = machine_.troubles_ended;
  for (int times = 0; !(needed ? machine_.run_until(goal) : goal()); pause(times)) {
    if (machine_.troubles_ended != ended || machine_.exiting_) return false;
  }
  return true;
}

void* Launch::touch(const void* data, std::size_t bytes, bool writes) {
  if (data == nullptr) return nullptr;
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  const auto allocation = machine_->memory.find(data);
  if (bytes > 0) task_.accesses.push_back({allocation, address, address + bytes, writes});
  return allocation ? allocation->bytes.get() + (address - allocation->address)
                    : const_cast<void*>(data);
}

cudaError_t Launch::queue(cudaStream_t handle, Work work, const char* function) {
  if (const cudaError_t refusal = machine_.refusal()) return noted(refusal);
  ++machine_->counts().launches;
  if (function != nullptr && machine_->fails(function)) return noted(cudaErrorUnknown);
  CUstream_st& stream = machine_->stream(handle);
  if (stream.gpu != machine_->gpu()) return noted(cudaErrorInvalidResourceHandle);
  queue_on(stream, std::move(work));
  return noted(machine_->sticky);
}

void Launch::queue_on(CUstream_st& stream, Work work) {
  task_.work = std::move(work);
  machine_->push(stream, std::move(task_));
  if (machine_->settings.launches_block && stream.graph == nullptr) {
    machine_.wait(machine_->record(stream));
  }
}

}  // namespace brigade::simulation
