#include "trace/recorder.h"

#include <brigade/error.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <utility>

#include "core/system.h"
#include "trace/errand.h"

namespace brigade::trace {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t closed_lanes_kept = 64;
constexpr std::size_t stacks_kept = 4;

// The folder stays the same if the program changes directory.
std::string absolute(const std::string& folder) {
  std::error_code error;
  const auto path = std::filesystem::absolute(folder, error);
  return error ? folder : path.string();
}

bool is_pending(const LaneEntry& lane) {
  if (lane.state.failed != 0 || lane.state.closed) return false;
  return lane.state.pair ? lane.awaited.load() != 0 : lane.ended.load() < lane.queued.load();
}

LaneState snapshot(const LaneEntry& lane, std::span<const Task> pending) {
  LaneState state = lane.state;
  state.queued = lane.queued.load();
  state.started = lane.started.load();
  if (state.head || state.closed || state.queued == lane.ended.load()) return state;
  const auto head = std::ranges::find_if(pending, [&](const Task& task) {
    return task.lane == state.id && (!state.pair || task.sequence + 1 == lane.awaited.load());
  });
  if (head == pending.end()) return state;
  state.head = *head;
  state.waited = std::chrono::duration<double>(lane.stalled.load()).count();
  return state;
}

}  // namespace

Recorder::Recorder(int rank, const Environment& environment, Log log)
    : rank_(rank),
      folder_(environment.trace_folder.empty() ? "" : absolute(environment.trace_folder)),
      dumps_at_exit_(environment.trace_at_exit),
      log_(std::move(log)) {}

int Recorder::open(const Entry& lane) {
  const std::lock_guard lock(mutex_);
  open_.push_back(lane);
  return lane->state.id = next_id_++;
}

void Recorder::keep_head(LaneEntry& lane) {
  if (lane.queued.load() == lane.ended.load()) return;
  lane.state = snapshot(lane, ring.tasks(true));
  ring.abort_all_of(lane.state.id);
}

void Recorder::close(const Entry& lane) {
  const std::lock_guard lock(mutex_);
  keep_head(*lane);
  if (lane->state.head && lane->state.failed == 0) {
    lane->state.error = "it closed the channel with this operation unfinished.";
    lane->state.failed = wall_time();
  }
  lane->state.closed = true;
  std::erase(open_, lane);
  closed_.push_back(lane);
  if (closed_.size() > closed_lanes_kept) closed_.pop_front();
}

void Recorder::fail(const Entry& lane, const std::string& error) {
  const std::lock_guard lock(mutex_);
  keep_head(*lane);
  if (lane->state.failed != 0) return;
  lane->state.error = error;
  lane->state.failed = wall_time();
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
  std::optional<std::string> circle;
  for (const Entry& lane : open_) {
    const std::uint64_t ended = lane->ended.load();
    const bool pending = is_pending(*lane);
    const bool stuck = pending && lane->was_pending && ended == lane->ended_before;
    lane->was_pending = pending;
    lane->ended_before = ended;
    // A task that is seen for the first time came at some moment since the last tick.
    lane->stalled = stuck ? lane->stalled.load() + elapsed : pending ? elapsed / 2 : 0s;
    lane->warned &= stuck;
    if (stuck && !lane->warned && lane->stalled.load() >= lane->warn_after) circle = lane->circle;
  }
  return circle;
}

void Recorder::mark_warned() {
  const std::lock_guard lock(mutex_);
  for (const Entry& lane : open_) lane->warned = lane->was_pending;
}

RankState Recorder::state() const {
  RankState state{.rank = rank_, .host = host_name(), .pid = getpid(), .time = wall_time()};
  const std::lock_guard lock(mutex_);
  const auto pending = ring.tasks(true);
  for (const Entry& lane : closed_) state.lanes.push_back(snapshot(*lane, {}));
  for (const Entry& lane : open_) state.lanes.push_back(snapshot(*lane, pending));
  for (const RoundProbe& probe : reducers_) state.rounds.push_back(probe());
  return state;
}

void Recorder::dump(const RankState& state, const std::string& occasion) {
  if (folder_.empty()) return;
  const auto take = [&] {
    const std::lock_guard lock(mutex_);
    return take_stacks_;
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
    auto written = run_errand<void>(
        [folder = folder_, name = cat("rank-", rank_, ".jsonl"),
         text = encode_dump(state, stacks_, ring.tasks(false))] {
          std::filesystem::create_directories(folder);
          write_file(cat(folder, "/", name), text);
        },
        10s);
    if (!is_ready(written)) throw Error("the file system does not answer");
    written.get();
    failure_ = "";
  } catch (const std::exception& error) {
    const auto failure = cat("cannot write a trace under ", folder_, " (", error.what(),
                             "). Name another folder in BRIGADE_TRACE_DIR.");
    if (std::exchange(failure_, failure).value_or("").empty()) log_.warning(failure);
  }
}

std::optional<std::string> Recorder::dump_failure() {
  const std::lock_guard lock(dump_mutex_);
  return failure_;
}

}  // namespace brigade::trace
