#include "trace/recorder.h"

#include <brigade/error.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <utility>

#include "core/system.h"
#include "core/thread.h"
#include "trace/dump_folder.h"

namespace brigade::trace {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t closed_logs_kept = 64;
constexpr std::size_t stacks_kept = 4;

// The folder stays the same if the program changes directory.
std::string absolute(const std::string& folder) {
  std::error_code error;
  const auto path = std::filesystem::absolute(folder, error);
  return error ? folder : path.string();
}

bool is_pending(const OpLogEntry& op_log) {
  if (op_log.state.failed != 0 || op_log.state.closed) return false;
  return op_log.state.pair ? op_log.awaited.load() != 0
                           : op_log.ended.load() < op_log.queued.load();
}

std::uint64_t progress_of(const OpLogEntry& op_log) {
  return 1 + op_log.queued.load() + op_log.ended.load() + (op_log.state.failed != 0 ? 1 : 0);
}

OpLogState snapshot(const OpLogEntry& op_log, std::span<const OpRecord> pending) {
  OpLogState state = op_log.state;
  state.queued = op_log.queued.load();
  state.started = op_log.started.load();
  if (state.head || state.closed || state.queued == op_log.ended.load()) return state;
  const auto head = std::ranges::find_if(pending, [&](const OpRecord& task) {
    return task.lane == state.id && (!state.pair || task.sequence + 1 == op_log.awaited.load());
  });
  if (head == pending.end()) return state;
  state.head = *head;
  state.waited = std::chrono::duration<double>(op_log.stalled.load()).count();
  return state;
}

}  // namespace

Recorder::Recorder(int rank, const Environment& environment, Log log)
    : rank_(rank),
      folder_(environment.trace_folder.empty() ? "" : absolute(environment.trace_folder)),
      dumps_at_exit_(environment.trace_at_exit),
      log_(std::move(log)),
      attempt_(new_attempt()) {}

int Recorder::open(const Entry& op_log) {
  const std::lock_guard lock(mutex_);
  open_.push_back(op_log);
  return op_log->state.id = next_id_++;
}

void Recorder::keep_head(OpLogEntry& op_log) {
  if (op_log.queued.load() == op_log.ended.load()) return;
  op_log.state = snapshot(op_log, ring.tasks(true));
  ring.abort_all_of(op_log.state.id);
}

void Recorder::close(const Entry& op_log) {
  const std::lock_guard lock(mutex_);
  keep_head(*op_log);
  if (op_log->state.head && op_log->state.failed == 0) {
    op_log->state.error = "it closed the channel with this operation unfinished.";
    op_log->state.failed = wall_time();
  }
  op_log->state.closed = true;
  closed_progress_ += progress_of(*op_log) + 1;
  std::erase(open_, op_log);
  closed_.push_back(op_log);
  if (closed_.size() > closed_logs_kept) closed_.pop_front();
}

void Recorder::fail(const Entry& op_log, const std::string& error) {
  const std::lock_guard lock(mutex_);
  keep_head(*op_log);
  if (op_log->state.failed != 0) return;
  op_log->state.error = error;
  op_log->state.failed = wall_time();
}

std::list<Recorder::RoundProbe>::iterator Recorder::add_reducer(RoundProbe probe) {
  const std::lock_guard lock(mutex_);
  return reducers_.insert(reducers_.end(), std::move(probe));
}

void Recorder::remove_reducer(std::list<RoundProbe>::iterator probe) {
  const std::lock_guard lock(mutex_);
  reducers_.erase(probe);
}

void Recorder::take_stacks_with(std::function<std::string()> take) {
  const std::lock_guard lock(mutex_);
  take_stacks_ = std::move(take);
}

std::optional<std::string> Recorder::tick(Clock::duration elapsed) {
  const std::lock_guard lock(mutex_);
  std::optional<std::string> group;
  for (const Entry& op_log : open_) {
    const std::uint64_t ended = op_log->ended.load();
    const bool pending = is_pending(*op_log);
    const bool stuck = pending && op_log->was_pending && ended == op_log->ended_before;
    op_log->was_pending = pending;
    op_log->ended_before = ended;
    // A task that is seen for the first time came at some moment since the last tick.
    op_log->stalled = stuck ? op_log->stalled.load() + elapsed : pending ? elapsed / 2 : 0s;
    op_log->warned &= stuck;
    if (stuck && !op_log->warned && op_log->stalled.load() >= op_log->warn_after)
      group = op_log->group;
  }
  return group;
}

void Recorder::mark_warned() {
  const std::lock_guard lock(mutex_);
  for (const Entry& op_log : open_) op_log->warned = op_log->was_pending;
}

RankState Recorder::state() const {
  RankState state{.rank = rank_, .host = host_name(), .pid = getpid(), .time = wall_time()};
  const std::lock_guard lock(mutex_);
  const auto pending = ring.tasks(true);
  for (const Entry& op_log : closed_) state.lanes.push_back(snapshot(*op_log, {}));
  for (const Entry& op_log : open_) state.lanes.push_back(snapshot(*op_log, pending));
  for (const RoundProbe& probe : reducers_) state.rounds.push_back(probe());
  return state;
}

std::map<int, std::uint64_t> Recorder::ended() const {
  const std::lock_guard lock(mutex_);
  std::map<int, std::uint64_t> counts;
  for (const Entry& op_log : open_) counts[op_log->state.id] = op_log->ended.load();
  return counts;
}

std::uint64_t Recorder::progress() const {
  const std::lock_guard lock(mutex_);
  std::uint64_t sum = closed_progress_;
  for (const Entry& op_log : open_) sum += progress_of(*op_log);
  return sum;
}

void Recorder::begin_attempt(std::string attempt) {
  const std::lock_guard lock(mutex_);
  attempt_ = std::move(attempt);
}

std::string Recorder::folder() const {
  const std::lock_guard lock(mutex_);
  return folder_.empty() ? "" : folder_of_attempt(folder_, attempt_).string();
}

void Recorder::dump(const RankState& state, const std::string& occasion,
                    const std::string& folder) {
  if (folder.empty()) return;
  const auto [take, own_folder] = [&] {
    const std::lock_guard lock(mutex_);
    return std::pair(take_stacks_, folder_of_attempt(folder, attempt_));
  }();
  std::string stacks;
  try {
    if (take && !occasion.empty()) stacks = take();
  } catch (const Error& error) {
    stacks = cat("No stacks: ", error.what());
  }

  const std::lock_guard lock(dump_mutex_);
  if (!stacks.empty()) stacks_.push_back({occasion, state.time, stacks});
  if (stacks_.size() > stacks_kept) stacks_.erase(stacks_.begin());
  try {
    auto written = run_with_timeout<void>(
        [folder, own = own_folder, created = created_, name = cat("rank-", rank_, ".jsonl"),
         text = encode_dump(state, stacks_, ring.tasks(false))] {
          const bool first = std::filesystem::create_directories(own);
          write_file(own / name, text);
          if (first) remove_old_attempts(folder, created);
        },
        10s);
    if (!is_ready(written)) throw Error("the file system does not answer");
    written.get();
    if (folder == folder_) failure_ = "";
  } catch (const std::exception& error) {
    std::string failure = cat("cannot write a trace under ", folder, " (", error.what(), ").");
    if (folder != folder_) return log_.warning(failure);
    failure += " Name another folder in BRIGADE_TRACE_DIR.";
    if (std::exchange(failure_, failure).value_or("").empty()) log_.warning(failure);
  }
}

std::optional<std::string> Recorder::dump_failure() {
  const std::lock_guard lock(dump_mutex_);
  return failure_;
}

}  // namespace brigade::trace
