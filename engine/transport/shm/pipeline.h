// The protocol behind every shared-memory operation.
//
// An operation is a task of one or more steps, and a step has three phases:
//
//   rank 0   publish ──┬─→ combine ──┬─→ collect      publish: put out what the peers will read
//                      ╳             ╳                combine: work on what all have published
//   rank 1   publish ──┴─→ combine ──┴─→ collect      collect: take what all have combined
//
// Steps are numbered through the pipeline's life, and each rank counts in shared memory how many
// it has taken through each phase. A rank alone writes its counters, after the phase's work, with
// release order; peers load them with acquire order before they touch what that phase wrote or
// overwrite what it read. Nothing else orders the data, and no phase ever waits: one that is not
// due is left for a later poll. So publishing runs ahead of a late peer, across tasks too.
//
// A rank about to sleep marks its futex and then reads the counters again; a rank that has
// moved a counter then looks at those marks. All four accesses are sequentially consistent, so at
// least one of the two sees the other.
//
// Whoever submits or waits does the work. If no thread of a rank does, a waiting peer calls that
// rank's helper thread before it sleeps: see helper.h.
//
// A rank that fails writes the reason into its control block. Its peers find that, or its death,
// before they sleep, and throw it. The pipeline cannot be used again.
#pragma once

#include <atomic>
#include <deque>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "core/membership.h"
#include "core/thread_pool.h"
#include "device/device.h"
#include "transport/op_tracker.h"
#include "transport/shm/helper.h"

namespace brigade::shm {

class Task : public Event {
 public:
  bool done() final;
  void block(Stream /*consumer*/) final { synchronize(); }
  void synchronize(Timeout timeout = {}) final;
  void synchronize(const WaitPolicy& wait_policy);

 protected:
  enum class Kind : std::uint8_t {
    parallel,  // it has memory of its own, and several threads may publish or combine steps at once
    staged,    // it uses stage(), so it publishes only as far ahead as the ring is deep
  };
  Task(Header header, std::size_t steps, Kind kind);

  virtual void publish(std::size_t /*step*/) {}
  virtual void combine(std::size_t /*step*/) {}
  // Follows the last combine(), before the peers learn of that.
  virtual void conclude() {}
  virtual void collect(std::size_t /*step*/) {}

  int rank() const;
  int ranks() const;
  std::size_t steps() const { return steps_; }
  // The buffer of Pipeline::stage_bytes() that `rank` writes for this step.
  std::byte* stage(int rank, std::size_t step) const;

 private:
  friend class Pipeline;
  enum class State : std::uint8_t { pending, finished, failed };
  std::uint64_t end() const { return first_ + steps_; }

  Op op_;
  std::size_t steps_;
  Kind kind_;
  Pipeline* pipeline_ = nullptr;
  std::uint64_t first_ = 0;  // the pipeline's number for step 0
  std::atomic<State> state_{State::pending};
  std::exception_ptr error_;
};

// Who works on a task until someone waits for it.
enum class Driver : std::uint8_t {
  caller,  // submit() does all that is due, then returns
  helper,  // submit() returns at once
};

// Thread-safe. Every rank must submit the same tasks in the same order.
class Pipeline {
 public:
  // How much zeroed shared memory each rank brings.
  static std::size_t control_bytes(std::size_t stage_bytes);

  // `controls` has a view of that memory, and `doorbells` one of the Doorbell, for every rank. The
  // `channel` is a number that all ranks put into their headers. Up to `threads` work on a parallel
  // task.
  Pipeline(Membership members, std::uint64_t channel, Views controls, Views doorbells,
           std::size_t stage_bytes, std::size_t threads = 1);
  // Pending tasks fail. No thread may be waiting for one.
  ~Pipeline();

  void submit(const std::shared_ptr<Task>& task, Driver driver);
  // Does all that is due.
  void catch_up();
  // Fails every pending and later task, here and on the peers.
  void abort(std::exception_ptr error);

  // For a rank that waits elsewhere, in an operation that its peers have yet to end with it. Throws
  // if one of them is gone.
  void check_alive(const Header& header) const;

  const Membership& members() const { return members_; }
  OpTracker& ops() { return ops_; }
  std::size_t stage_bytes() const { return stage_bytes_; }
  const Views& doorbells() const { return doorbells_; }

 private:
  friend class Helper;
  friend class Task;
  using Counter = std::atomic<std::uint64_t> ControlBlock::*;

  ControlBlock& control(int rank) const;
  Doorbell& doorbell(int rank) const;
  PeerStatus status_of(int rank) const;
  void wake_ranks() const;
  void hand_to_helper() const;
  bool advance();
  bool publish_step();
  bool combine_step();
  bool collect_step();
  std::uint64_t take_steps(Task& task, void (Task::*phase)(std::size_t), std::uint64_t step,
                           std::uint64_t due);
  bool all_passed(Counter counter, std::uint64_t& least, std::uint64_t step) const;
  void move(Counter counter, std::uint64_t steps);
  void end_front(const std::exception_ptr& error);
  void check_headers_of(const Task& task) const;
  void check_peers();
  void before_sleep();
  void check_alive(const Header& header, std::uint64_t end) const;
  std::string timeout_message();
  void wait_for(Task& task, const WaitPolicy& wait_policy);

  // The Helper calls these three. None throws: an error aborts the pipeline.
  bool is_neglected();
  Poll help();
  void look_for_trouble();

  const Membership members_;
  const std::uint64_t channel_;
  const Views controls_;
  const Views doorbells_;
  const std::size_t stage_bytes_;
  Fault fault_;
  OpTracker ops_{members_, "shm", HeaderCheck::at_once, fault_};

  std::mutex mutex_;
  std::deque<std::shared_ptr<Task>> tasks_;  // the front one is the next to collect
  std::size_t publishing_ = 0;               // indices into tasks_
  std::size_t combining_ = 0;
  std::uint64_t next_step_ = 0;
  // The slowest rank's counters, when they were last read. Each read costs a cache miss.
  std::uint64_t least_published_ = 0;
  std::uint64_t least_combined_ = 0;
  std::uint64_t least_collected_ = 0;
  ThreadPool pool_;

  std::atomic<int> waiters_{0};  // while there are any, the helper stands back
  const std::shared_ptr<Helper> helper_;
  // For the helper's thread.
  std::uint64_t front_seen_ = 0;        // the end of the front task, at its last look
  std::optional<WaitingTime> stalled_;  // since it found that it could do nothing here
};

}  // namespace brigade::shm
