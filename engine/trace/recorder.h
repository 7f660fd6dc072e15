// All that one rank remembers: its tasks, its op logs and its reducers. Thread-safe.
#pragma once

#include <atomic>
#include <deque>
#include <filesystem>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "core/log.h"
#include "trace/ring.h"
#include "trace/state.h"

namespace brigade::trace {

// What an OpLog (watch.h) shares with the Recorder.
struct OpLogEntry {
  // Counts of tasks, which the op log moves without a lock.
  std::atomic<std::uint64_t> queued{0};
  std::atomic<std::uint64_t> started{0};
  std::atomic<std::uint64_t> ended{0};
  // On a pair's op log only a wait shows that a task has ended, so just that task counts as
  // pending. `awaited` is one more than that task's sequence number, or zero.
  std::atomic<std::uint64_t> awaited{0};
  // For how long tasks have been pending and none has ended.
  std::atomic<Clock::duration> stalled{};

  // Under the recorder's lock.
  OpLogState state;
  std::string group;  // the token of its diagnosis group
  Clock::duration warn_after{};
  std::uint64_t ended_before = 0;  // at the last tick
  bool was_pending = false;
  bool warned = false;
};

class Recorder {
 public:
  using Entry = std::shared_ptr<OpLogEntry>;
  using RoundProbe = std::function<RoundState()>;

  Recorder(int rank, const Environment& environment, Log log);

  Ring ring;
  std::atomic<std::int64_t> step{0};

  // Returns the op log's id.
  int open(const Entry& op_log);
  void close(const Entry& op_log);
  // Aborts the op log's pending tasks. The first error is the one that is kept.
  void fail(const Entry& op_log, const std::string& error);
  std::list<RoundProbe>::iterator add_reducer(RoundProbe probe);
  void remove_reducer(std::list<RoundProbe>::iterator probe);
  void take_stacks_with(std::function<std::string()> take);

  // Counts `elapsed` against the op logs that are stuck. If it is time to warn of one, returns the
  // token of its diagnosis group.
  std::optional<std::string> tick(Clock::duration elapsed);
  // No op log that is stuck now will be warned of again.
  void mark_warned();

  int rank() const { return rank_; }
  RankState state() const;
  // How many tasks of each open op log have ended, by its id.
  std::map<int, std::uint64_t> ended() const;
  // A number that changes whenever a task is queued or ends, and whenever an op log opens, closes
  // or fails.
  std::uint64_t progress() const;

  // The dumps from now on belong to that attempt (dump_folder.h).
  void begin_attempt(std::string attempt);
  // Writes the dump, with the threads' present stacks if there is an `occasion`.
  // A failure is only a warning.
  void dump(const RankState& state, const std::string& occasion) { dump(state, occasion, folder_); }
  void dump(const RankState& state, const std::string& occasion, const std::string& folder);
  // Why the latest dump failed: empty if it succeeded, and nothing before the first dump.
  std::optional<std::string> dump_failure();
  // The folder of the present attempt, or empty if dumps go nowhere.
  std::string folder() const;
  bool dumps_at_exit() const { return dumps_at_exit_; }

 private:
  void keep_head(OpLogEntry& op_log);

  const int rank_;
  const std::string folder_;
  const bool dumps_at_exit_;
  const Log log_;
  const std::filesystem::file_time_type created_ = std::filesystem::file_time_type::clock::now();

  mutable std::mutex mutex_;
  std::vector<Entry> open_;
  std::deque<Entry> closed_;  // the last few, whose tasks the ring may still hold
  int next_id_ = 0;
  std::uint64_t closed_progress_ = 0;  // what the closed op logs count for
  std::string attempt_;
  std::list<RoundProbe> reducers_;
  std::function<std::string()> take_stacks_;

  std::mutex dump_mutex_;
  std::vector<Stacks> stacks_;  // the last few
  std::optional<std::string> failure_;
};

}  // namespace brigade::trace
