// A rank's one helper thread for shared memory, which serves all of that rank's pipelines.
//
// A peer that is about to sleep calls it through the rank's Doorbell. It then works on every
// pipeline that has pending tasks and no waiting thread. That guarantees progress whatever the
// rank's own threads are blocked in, and costs nothing while the ranks keep pace. It also takes up
// a task that nobody has waited for in a while, so that every pending task has a deadline.
//
// Any thread may call it.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "transport/shm/control_block.h"
#include "transport/shm/segment.h"

namespace brigade::shm {

class Pipeline;

class Helper {
 public:
  // The helper that this process has for that global rank, for as long as anyone holds it.
  static std::shared_ptr<Helper> of(int rank);
  Helper();
  ~Helper();

  // For a new view of a peer's Doorbell, returns the view that this rank has of it already, if any.
  // Many groups then need no more mappings than one.
  std::shared_ptr<std::byte> one_view(const std::shared_ptr<std::byte>& fresh);

  void add(Pipeline* pipeline);
  // Once it returns, the thread no longer uses the pipeline.
  void remove(Pipeline* pipeline);

  // The memory of the rank's Doorbell, and a view of it.
  const Segment segment = create_segment(sizeof(Doorbell));
  const std::shared_ptr<std::byte> view = map_segment(segment, sizeof(Doorbell));

 private:
  void run();
  bool finds_neglected_task();
  void serve();

  Doorbell& doorbell_ = *reinterpret_cast<Doorbell*>(view.get());
  std::mutex mutex_;
  std::vector<Pipeline*> pipelines_;
  std::map<std::uint64_t, std::weak_ptr<std::byte>> peers_;  // by their Doorbells' ids
  std::atomic<bool> stopping_{false};
  std::thread thread_;
};

}  // namespace brigade::shm
