#include "trace/watchdog.h"

#include <brigade/error.h>
#include <pthread.h>

#include <algorithm>
#include <cstdlib>
#include <map>
#include <utility>

#include "core/forks.h"
#include "core/process.h"
#include "core/thread.h"
#include "trace/dump_request.h"
#include "trace/trouble.h"
#include "trace/watch.h"

namespace brigade::trace {
namespace {

using namespace std::chrono_literals;

constexpr Clock::duration tick = 100ms;
constexpr std::size_t groups_remembered = 16;

Trouble trouble_of(const std::exception_ptr& error, const std::vector<Sighting>& sightings) {
  const std::string text = message_of(error);
  Trouble trouble{kind_of_trouble(text, is_a<TimeoutError>(error) ? "hang" : "error"), text};
  for (const Sighting& sighting : sightings) trouble.ranks.push_back(sighting.rank);
  return trouble;
}

// The process's watchdogs. Those that still run when it exits leave their last states then.
struct Registry {
  std::mutex mutex;
  std::map<int, std::weak_ptr<Watchdog>> by_rank;

  Registry() {
    std::atexit([] {
      for (const auto& watchdog : process_wide<Registry>().all()) watchdog->stop(Fate::exited);
    });
  }
  void reset_in_child() { by_rank.clear(); }

  std::vector<std::shared_ptr<Watchdog>> all() {
    const std::lock_guard lock(mutex);
    std::vector<std::shared_ptr<Watchdog>> living;
    for (const auto& [rank, entry] : by_rank) {
      if (auto watchdog = entry.lock()) living.push_back(std::move(watchdog));
    }
    return living;
  }
};

Registry& registry() { return process_wide<Registry>(); }

}  // namespace

std::shared_ptr<Watchdog> Watchdog::of(int rank, const Environment& environment, const Log& log) {
  const std::lock_guard lock(registry().mutex);
  auto& entry = registry().by_rank[rank];
  auto watchdog = entry.lock();
  if (!watchdog) {
    entry = watchdog = owned_by_this_process(std::make_unique<Watchdog>(rank, environment, log));
  }
  return watchdog;
}

std::shared_ptr<Watchdog> Watchdog::find(int rank) {
  const std::lock_guard lock(registry().mutex);
  return registry().by_rank[rank].lock();
}

void note_exit_error(const std::string& error) {
  if (error.empty()) return;
  for (const auto& watchdog : registry().all()) watchdog->set_exit_error(error);
}

void Watchdog::set_exit_error(const std::string& error) {
  {
    const std::lock_guard lock(mutex_);
    exit_error_ = error;
  }
  // The peers notice when this rank's channels close, which is before the process ends.
  post_state();
}

Watchdog::Watchdog(int rank, const Environment& environment, const Log& log)
    : log_(log.named("watchdog")),
      recorder_(rank, environment, log_),
      thread_(start_thread("the watchdog", [this] { run(); })) {}

Watchdog::~Watchdog() { stop(Fate::left); }

void Watchdog::stop(Fate fate) {
  {
    const std::lock_guard lock(mutex_);
    if (std::exchange(stopped_, true)) return;
  }
  stopping_.notify_all();
  thread_.join();
  const std::lock_guard lock(posting_);
  const RankState last = state(fate);
  for (const auto& group : groups()) group->post(last);
  const bool crashed = !last.last_words.empty() && ranks_in(last.peers).size() > 1;
  if (recorder_.dumps_at_exit() || crashed) recorder_.dump(last, "");
}

std::vector<std::shared_ptr<DiagnosisGroup>> Watchdog::groups() {
  const std::lock_guard lock(mutex_);
  std::vector<std::shared_ptr<DiagnosisGroup>> groups;
  for (const Joined& joined : joined_) groups.push_back(joined.group);
  return groups;
}

std::shared_ptr<DiagnosisGroup> Watchdog::group_around(std::vector<int> ranks) {
  std::ranges::sort(ranks);
  const auto key = [](const Joined& joined) {
    return std::pair(joined.group->ranks().size(), joined.group->token());
  };
  const std::lock_guard lock(mutex_);
  const Joined* widest = nullptr;
  for (const Joined& joined : joined_) {
    if (joined.handle.expired() || !std::ranges::includes(joined.group->ranks(), ranks)) continue;
    if (widest == nullptr || key(joined) > key(*widest)) widest = &joined;
  }
  return widest == nullptr ? nullptr : widest->handle.lock();
}

std::shared_ptr<DiagnosisGroup> Watchdog::newest_group_around(const std::vector<int>& ranks) {
  std::shared_ptr<DiagnosisGroup> newest;
  for (const auto& group : groups()) {
    if (std::ranges::includes(group->ranks(), ranks)) newest = group;
  }
  return newest;
}

std::shared_ptr<DiagnosisGroup> Watchdog::join(const std::shared_ptr<DiagnosisGroup>& group) {
  std::shared_ptr<DiagnosisGroup> handle(group.get(), [this, group](auto*) { leave(group); });
  const std::lock_guard lock(mutex_);
  joined_.push_back({group, handle});
  job_.circles.push_back(group->token());
  if (job_.circles.size() > groups_remembered) job_.circles.erase(job_.circles.begin() + 1);
  const std::size_t widest = ranks_in(job_.peers).size();
  if (group->ranks().size() > widest) job_.peers = runs_of(group->ranks());
  if (group->ranks().size() >= widest) recorder_.begin_attempt(group->token());
  return handle;
}

void Watchdog::leave(const std::shared_ptr<DiagnosisGroup>& group) {
  {
    const std::lock_guard lock(mutex_);
    std::erase_if(joined_, [&](const Joined& joined) { return joined.group == group; });
    if (stopped_) return;
  }
  const std::lock_guard lock(posting_);
  group->post(state(Fate::left));
}

// A last state repeats the earlier sightings. By then peers have ended because of the fault, and
// must not be taken for its cause.
RankState Watchdog::state(Fate fate) {
  RankState state = recorder_.state();
  if (fate == Fate::alive) {
    for (const auto& group : groups()) {
      std::ranges::copy(group->sightings(), std::back_inserter(state.sightings));
    }
  }
  const std::lock_guard lock(mutex_);
  if (fate == Fate::alive) sightings_ = state.sightings;
  state.sightings = sightings_;
  state.fate = fate == Fate::left && !exit_error_.empty() ? Fate::exited : fate;
  state.last_words = exit_error_;
  state.inquiry = request_;
  state.circles = job_.circles;
  state.peers = job_.peers;
  return state;
}

bool Watchdog::sleep(Clock::duration time) {
  std::unique_lock lock(mutex_);
  return !stopping_.wait_for(lock, time, [&] { return stopped_; });
}

void Watchdog::run() {
  pthread_setname_np(pthread_self(), "brigade-watch");
  thread_id_ = std::this_thread::get_id();
  auto last = Clock::now();
  // The time for which a whole job is suspended is not time that anyone has waited.
  const auto count_time = [&](Clock::duration most) {
    const auto now = Clock::now();
    return recorder_.tick(std::min(now - std::exchange(last, now), most));
  };
  while (sleep(tick)) {
    try {
      answer();  // first, since a wait that a peer has asked about needs no second warning
      if (const auto stuck = count_time(longest_gap)) {
        for (const auto& group : groups()) {
          if (group->token() != *stuck) continue;
          recorder_.mark_warned();
          const auto [verdict, led] = ask_why(*group);
          if (led && !verdict.text.empty()) log_.warning(verdict.text, where_dumps_are());
        }
      }
      for (const auto& group : groups()) {
        group->search_for_deadlock(recorder_,
                                   [&](const Verdict& found) { return report_deadlock(found); });
      }
      count_time(60s);
    } catch (const std::exception& error) {
      log_.debug("a round of the watchdog failed: ", error.what());
    }
  }
}

void Watchdog::answer() {
  for (const auto& group : groups()) {
    if (const auto verdict = group->new_verdict(); verdict && !verdict->text.empty()) {
      tell_listeners({kind_of_trouble(verdict->text, "hang"), verdict->text, verdict->culprits});
    }
    auto request = group->new_request();
    if (!request) continue;
    if (const auto asked = as_dump_request(*request)) {
      if (std::exchange(dump_request_, *request) == *request) continue;  // by another way
      const std::lock_guard lock(posting_);
      RankState now = state();
      now.inquiry = asked->inquiry;
      recorder_.dump(now, "the request", asked->folder);
      continue;
    }
    {
      const std::lock_guard lock(mutex_);
      request_ = std::move(*request);
    }
    recorder_.mark_warned();
    const std::lock_guard lock(posting_);
    const RankState now = state();
    group->post(now);
    // Ranks that ask at the same moment may each be heard once.
    if (Clock::now() - dumped_ < 3 * tick) continue;
    recorder_.dump(now, "a long wait");
    dumped_ = Clock::now();
  }
}

std::string Watchdog::report_deadlock(const Verdict& verdict) {
  {
    const std::lock_guard lock(posting_);
    recorder_.dump(state(), "a deadlock");
  }
  std::string message = verdict.text + where_dumps_are();
  tell_listeners({"hang", message, verdict.culprits});
  return message;
}

DiagnosisGroup::Finding Watchdog::ask_why(DiagnosisGroup& group, std::optional<Loss> loss) {
  const bool own_thread = std::this_thread::get_id() == thread_id_.load();
  return group.ask_why([&] { return state(); },
                       [&](Clock::duration time) {
                         if (own_thread) answer();
                         return sleep(time);
                       },
                       loss);
}

std::string Watchdog::where_dumps_are() {
  if (recorder_.folder().empty()) return {};
  const std::lock_guard lock(posting_);  // a dump may be under way
  if (!recorder_.dump_failure()) recorder_.dump(state(), "a long wait");
  if (const auto failure = recorder_.dump_failure(); failure && !failure->empty()) {
    return cat("\nThere are no stacks and no timeline: ", *failure);
  }
  return cat("\nFor stacks and a timeline, run: brigade trace ", shell_word(recorder_.folder()));
}

std::string Watchdog::explain(DiagnosisGroup& group, std::optional<Loss> loss) {
  try {
    const std::string text = ask_why(group, loss).verdict.text;
    return text.empty() ? text : cat("\n", text, where_dumps_are());
  } catch (const std::exception& error) {
    return cat("\nThe ranks could not be asked why: ", error.what());
  }
}

void Watchdog::post_state() {
  const std::lock_guard lock(posting_);
  const RankState now = state();
  for (const auto& group : groups()) group->post(now);
}

void Watchdog::report_fault(const std::exception_ptr& error) {
  faulted_ = true;
  // A program that ends with an exception aborts its groups, which is no trouble of their own.
  if (const RankState before = state(); before.last_words.empty()) {
    tell_listeners(trouble_of(error, before.sightings));
  }
  const std::lock_guard lock(posting_);
  const RankState now = state();
  recorder_.dump(now, "a fault");
  for (const auto& group : groups()) group->post(now);
}

}  // namespace brigade::trace
