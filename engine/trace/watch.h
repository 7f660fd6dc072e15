// How the rest of the engine is traced. A group has a Watch, each of its conversations an OpLog,
// and each of its reducers a RoundView. Without a Watch, an OpLog and a RoundView do nothing. A
// **task** is one operation of a conversation, such as a collective or a send.
//
// Tracing never ends a healthy operation: a dump that cannot be written is only a warning.
#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "core/rendezvous.h"
#include "trace/ring.h"

namespace brigade::trace {

class DiagnosisGroup;
class Recorder;
class Watchdog;
struct OpLogEntry;

// What only the layer that made the group can supply. Either function may be empty.
struct Surroundings {
  // Opens a connection to the job's store that nothing else uses.
  std::function<std::shared_ptr<Store>()> open_store{};
  // The stacks of the program's threads. Any thread may call it, and it must not wait for long.
  std::function<std::string()> take_stacks{};
};

// Gives the members' waits a diagnosis and a liveness check. Both use whatever diagnosis group
// holds all the members at the time, so they also serve a new group that has no Watch yet.
void assist(Membership& members);

// The program is ending with this exception, which the peers will be told.
void note_exit_error(const std::string& error);

class Watch {
 public:
  // Collective.
  Watch(const Membership& members, const Environment& environment, Rendezvous& rendezvous,
        const Surroundings& surroundings);
  // For some of the parent's members. It is not collective, but each member must have made the
  // same number of earlier Watches from this parent with this name and these members.
  Watch(const Membership& members, Watch& parent);

  // The same on all members, and on no other group.
  const std::string& key() const { return key_; }

 private:
  friend class OpLog;
  friend class RoundView;

  std::shared_ptr<Watchdog> watchdog_;
  std::shared_ptr<DiagnosisGroup> group_;  // the watchdog's handle, so it is dropped first
  int process_;
  std::string key_;
  std::mutex mutex_;
  std::map<std::string, int> opened_;  // how many op logs of each kind, and groups of each name
};

// Names a task that an OpLog has queued.
struct Ticket {
  std::uint64_t record = 0;    // its number in the Ring
  std::uint64_t sequence = 0;  // its number in the OpLog
};

// One ordered conversation. Every member must open the op logs of one `carrier` in the same order,
// and queue the same tasks in each. Thread-safe; the calls for a task cost tens of nanoseconds.
class OpLog {
 public:
  // `members` may be part of the group whose Watch they hold. `carrier` is "shm", "mpi", ...
  OpLog(const Membership& members, const std::string& carrier);
  // For the messages from one member to another.
  OpLog(const Membership& members, const std::string& carrier, int sender, int receiver);
  // Pending tasks count as aborted, but that is no fault.
  ~OpLog();

  Ticket queue(const Call& call);
  // This rank has begun its part. Without a time: as soon as it was queued.
  void start(Ticket ticket, Clock::time_point when = {});
  void complete(Ticket ticket, Clock::time_point when = Clock::now());
  // Queues, starts and completes an operation that runs in one call. If the operation throws, the
  // log has failed.
  void record(const Call& call, const std::function<void()>& operation);
  // A pair's task counts as pending only while a thread waits for it.
  void await(Ticket ticket);
  void stop_waiting();
  // Aborts every pending task. The first call tells the peers and writes the dump, so hold no lock.
  void fail(const std::exception_ptr& error);

  // For a thread that waits, to call now and then. Throws a PeerError if a member on this host has
  // died, left or given up without doing its part in the oldest pending task.
  void check_neighbours();
  // What is known of a member that is gone, to follow an error's message. It asks no peer. A
  // caller may know that the member is `dead` before the last of the member's threads has ended.
  std::string exit_report(int global_rank, bool dead) const;

 private:
  OpLog(const Membership& members, const std::string& carrier, std::vector<int> ranks, bool pair);

  std::shared_ptr<Watch> watch_;
  Recorder* recorder_ = nullptr;
  std::shared_ptr<OpLogEntry> entry_;
  int id_ = 0;
  std::string key_;
  std::vector<int> ranks_;  // global, in ascending order
  std::mutex reporting_;
  bool reported_ = false;
  std::atomic<Clock::time_point> checked_{};
};

// Shows the watchdog how far a reducer is. For the reducer's thread.
class RoundView {
 public:
  RoundView(const Membership& members, std::vector<std::string> tensor_names);
  ~RoundView();

  // The tensors of each bucket.
  void plan(std::vector<std::vector<std::size_t>> buckets);
  // A round opens. Without a `step`, its step is one more than the last round's.
  void open(std::optional<std::int64_t> step);
  void ready(std::size_t tensor) { ready_in_[tensor].store(step_.load(relaxed), relaxed); }
  // Comes before the launch, whose task then carries this reducer's step.
  void launch(std::size_t bucket);
  void close() { open_.store(false, relaxed); }

 private:
  static constexpr auto relaxed = std::memory_order_relaxed;
  RoundState state() const;

  std::shared_ptr<Watch> watch_;
  const std::vector<std::string> names_;
  std::vector<std::atomic<std::int64_t>> ready_in_;  // the step in which each tensor was last ready
  std::atomic<std::int64_t> step_{0};
  std::atomic<bool> open_{false};
  std::atomic<std::size_t> launched_{0};
  mutable std::mutex mutex_;
  std::vector<std::vector<std::size_t>> buckets_;
  std::list<std::function<RoundState()>>::iterator probe_;  // the recorder's
};

}  // namespace brigade::trace
