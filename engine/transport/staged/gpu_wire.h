// A wire is the library under the staged transport, which moves bytes on a GPU's stream. This is
// what all wires have in common. The host does not wait for their operations, so it learns from
// timed events when each ran, and the ranks compare their headers only as the round ends.
//
// One thread queues operations. Any may call abort(), collect() and owes_results(). Work that fails
// sets the GPU's fault, which its events then throw.
#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <mutex>
#include <utility>

#include "device/cuda/device.h"
#include "transport/group.h"
#include "transport/op_tracker.h"
#include "transport/payload.h"

namespace brigade {

class GpuWire {
 public:
  virtual ~GpuWire() = default;
  virtual std::string name() const = 0;
  // Queues the collective on the stream.
  virtual void move(Stream stream, const Arrays& arrays) = 0;
  // Frees a stream that is stuck in this wire.
  virtual void abort(std::exception_ptr error) = 0;

  // These stand around each operation, which may move() several times. begin() throws the GPU's
  // fault, if that is set, and end() returns the post event.
  void begin(Stream stream, const Header& header);
  virtual EventPtr end(Stream stream);

  const Membership& members() const { return members_; }
  cuda::Gpu& gpu() const { return *gpu_; }
  OpTracker& ops() { return ops_; }

 protected:
  GpuWire(const Group& group, const std::string& carrier, std::shared_ptr<cuda::Gpu> gpu);

  // Of the operation that is being queued.
  const Header& header() const { return begun_.op.header; }
  // Records the operations that have finished, and lets go of their events. Call it now and then.
  void collect();
  // Whether some stream has been told to go on after an operation that has not finished.
  bool owes_results();

  const Membership members_;
  const std::shared_ptr<cuda::Gpu> gpu_;
  OpTracker ops_;

 private:
  class Post;
  struct Entry {
    Op op;
    Clock::time_point queued;
    std::shared_ptr<Timer> start;
    std::shared_ptr<Timer> end{};
    std::shared_ptr<std::atomic<bool>> handed_out{};
  };

  const std::shared_ptr<LaunchOrder> order_;
  Entry begun_{};

  std::mutex mutex_;
  std::deque<Entry> entries_;
  // The last end, from which the GPU's clock is carried on.
  std::shared_ptr<Timer> anchor_;
  Clock::time_point anchor_time_;
  Clock::time_point looked_;
};

}  // namespace brigade
