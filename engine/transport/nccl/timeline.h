// Follows a wire's operations on the GPU, and tells the trace when each ran.
#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <mutex>

#include "device/cuda/device.h"
#include "trace/watch.h"

namespace brigade::nccl {

// One thread queues, and any may ask.
class Timeline {
 public:
  Timeline(cuda::Gpu& gpu, trace::OpLog& lane) : gpu_(gpu), op_log_(lane) {}

  void begin(Stream stream, const trace::Call& call);
  // Returns the operation's post event.
  EventPtr end(Stream stream);

  // Records the operations that have finished, and lets go of their events.
  void collect();
  // Whether some stream has been told to go on after an operation that has not finished.
  bool owes_results();

 private:
  class Post;
  struct Entry {
    trace::Ticket ticket;
    Clock::time_point queued;
    std::shared_ptr<cuda::Timer> start;
    std::shared_ptr<cuda::Timer> end{};
    std::shared_ptr<std::atomic<bool>> handed_out{};
  };

  cuda::Gpu& gpu_;
  trace::OpLog& op_log_;
  Entry begun_{};

  std::mutex mutex_;
  std::deque<Entry> entries_;
  // The last end, from which the GPU's clock is carried on.
  std::shared_ptr<cuda::Timer> anchor_;
  Clock::time_point anchor_time_;
  Clock::time_point looked_;
};

}  // namespace brigade::nccl
