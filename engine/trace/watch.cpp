#include "trace/watch.h"

#include <brigade/error.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "core/caller.h"
#include "core/system.h"
#include "trace/diagnosis.h"
#include "trace/dump_folder.h"
#include "trace/loss.h"
#include "trace/watchdog.h"

namespace brigade::trace {
namespace {

using namespace std::chrono_literals;

constexpr Clock::duration longest_silence = 60s;  // before a warning
constexpr std::size_t names_shown = 3;

Clock::duration time_between_checks(const DiagnosisGroup& group) {
  return 250ms + static_cast<int>(group.neighbour_count()) * 5ms;
}

// What a wait's checks need to know of its group.
struct Party {
  int rank;
  std::string name;
  std::vector<int> ranks;  // in ascending order
};

// After a fault, a new world may have replaced a rank of the old one.
std::string describe_gone(const Party& party) {
  const auto watchdog = Watchdog::find(party.rank);
  if (!watchdog || (party.name == "world" && watchdog->has_seen_fault())) return {};
  const auto group = watchdog->newest_group_around(party.ranks);
  if (!group) return {};
  auto gone = group->neighbours(party.ranks);
  std::erase_if(gone, [](const RankState& state) {
    return state.fate != Fate::dead && state.fate != Fate::exited;
  });
  if (gone.empty()) return {};
  // A rank that saw another go has probably ended because of that. This rank is about to end in
  // the same way, so it posts what it has seen.
  const auto cause = std::ranges::min_element(
      gone, {}, [](const RankState& state) { return !state.sightings.empty(); });
  watchdog->post_state();
  return describe_rank(*cause);
}

}  // namespace

void assist(Membership& members) {
  const auto party = std::make_shared<Party>(
      Party{members.global_ranks[members.rank], members.name, members.global_ranks});
  std::ranges::sort(party->ranks);
  members.liveness_check = [party] { return describe_gone(*party); };
  members.wait_policy.explain = [party] {
    const auto watchdog = Watchdog::find(party->rank);
    const auto group = watchdog ? watchdog->group_around(party->ranks) : nullptr;
    return group ? watchdog->explain(*group) : "";
  };
}

std::string explain_loss(const Membership& members, std::optional<int> peer) {
  const auto watchdog = Watchdog::find(members.global_ranks[members.rank]);
  const auto group = watchdog ? watchdog->group_around(members.global_ranks) : nullptr;
  if (peer) peer = members.global_ranks.at(*peer);
  return group ? watchdog->explain(*group, Loss{peer}) : "";
}

// A group whose members are all in one diagnosis group already uses that one, so a job mostly has
// just one, and a diagnosis sees across its groups.
Watch::Watch(const Membership& members, const Environment& environment, Rendezvous& rendezvous,
             const Surroundings& surroundings)
    : watchdog_(Watchdog::of(members.global_ranks[members.rank], environment, members.log)),
      group_(watchdog_->group_around(members.global_ranks)),
      process_(getpid()) {
  callers::enrol(members.global_ranks[members.rank]);
  if (surroundings.take_stacks) watchdog_->recorder().take_stacks_with(surroundings.take_stacks);
  // `group_` is held before the meeting, so that this rank cannot leave the group in the meantime.
  const std::string offer = group_ ? group_->token() : "";
  const auto decide = [](std::span<const std::string> all) {
    const auto first = split_fields(all.front());
    const auto agrees = [&](const auto& other) { return split_fields(other).at(0) == first[0]; };
    const auto answer = std::array{first.at(1), cat(std::ranges::all_of(all, agrees))};
    return std::vector(all.size(), join_fields(answer));
  };
  const auto answer = split_fields(rendezvous.consult(
      join_fields(std::array{offer, members.rank == 0 ? new_attempt() : ""}), decide));
  key_ = answer.at(0);
  if (group_ && answer.at(1) == "1") return;
  group_ = watchdog_->join(
      std::make_shared<DiagnosisGroup>(members, rendezvous, key_, surroundings.open_store));
}

Watch::Watch(const Membership& members, Watch& parent)
    : watchdog_(parent.watchdog_), group_(parent.group_), process_(getpid()) {
  const auto kind = cat(members.name, "/", encode_runs(members.global_ranks));
  const std::lock_guard lock(parent.mutex_);
  key_ = cat(std::hex, digest(cat(parent.key_, "/", kind, "/", parent.opened_[kind]++)));
}

OpLog::OpLog(const Membership& members, const std::string& carrier)
    : OpLog(members, carrier, members.global_ranks, false) {}

OpLog::OpLog(const Membership& members, const std::string& carrier, int sender, int receiver)
    : OpLog(members, carrier, {members.global_ranks.at(sender), members.global_ranks.at(receiver)},
            true) {}

OpLog::OpLog(const Membership& members, const std::string& carrier, std::vector<int> ranks,
             bool pair)
    : watch_(members.watch), ranks_(std::move(ranks)) {
  if (!watch_) return;
  const auto kind =
      cat(carrier, pair ? "/pair/" : "/", std::hex, digest(describe_ranks(ranks_)) >> 16);
  {
    const std::lock_guard lock(watch_->mutex_);
    key_ = cat(watch_->key_, "/", kind, "/", watch_->opened_[kind]++);
  }
  std::ranges::sort(ranks_);
  ranks_.erase(std::unique(ranks_.begin(), ranks_.end()), ranks_.end());
  entry_ = std::make_shared<OpLogEntry>();
  entry_->state = {.key = key_,
                   .group = members.name,
                   .carrier = carrier,
                   .ranks = runs_of(ranks_),
                   .pair = pair};
  entry_->group = watch_->group_->token();
  entry_->warn_after =
      std::min<Clock::duration>(longest_silence, members.wait_policy.timeout.now() / 2);
  recorder_ = &watch_->watchdog_->recorder();
  id_ = recorder_->open(entry_);
}

// In a forked child the recorder's lock may be held by a thread that is not there.
OpLog::~OpLog() {
  if (recorder_ != nullptr && getpid() == watch_->process_) recorder_->close(entry_);
}

Ticket OpLog::queue(const Call& call) {
  if (recorder_ == nullptr) return {};
  callers::enrol(recorder_->rank());
  const std::uint64_t sequence = entry_->queued.fetch_add(1, std::memory_order_relaxed);
  const std::int64_t step = recorder_->step.load(std::memory_order_relaxed);
  return {recorder_->ring.add(id_, sequence, step, call), sequence};
}

void OpLog::start(Ticket ticket, Clock::time_point when) {
  if (recorder_ == nullptr) return;
  recorder_->ring.start(ticket.record, when);
  entry_->started.store(ticket.sequence + 1, std::memory_order_relaxed);
}

void OpLog::complete(Ticket ticket, Clock::time_point when) {
  if (recorder_ == nullptr) return;
  recorder_->ring.end(ticket.record, Outcome::completed, when);
  entry_->ended.fetch_add(1, std::memory_order_relaxed);
}

void OpLog::record(const Call& call, const std::function<void()>& operation) {
  const Ticket ticket = queue(call);
  start(ticket);
  await(ticket);
  try {
    operation();
  } catch (const std::exception&) {
    fail(std::current_exception());
    throw;
  }
  stop_waiting();
  complete(ticket);
}

void OpLog::await(Ticket ticket) {
  if (recorder_ != nullptr) entry_->awaited.store(ticket.sequence + 1, std::memory_order_relaxed);
}

void OpLog::stop_waiting() {
  if (recorder_ != nullptr) entry_->awaited.store(0, std::memory_order_relaxed);
}

// A second caller waits for the first, so the dump exists before anyone can raise the error.
void OpLog::fail(const std::exception_ptr& error) {
  if (recorder_ == nullptr) return;
  recorder_->fail(entry_, message_of(error));
  const std::lock_guard lock(reporting_);
  if (!std::exchange(reported_, true)) watch_->watchdog_->report_fault(error);
}

void OpLog::check_neighbours() {
  if (recorder_ == nullptr || entry_->stalled.load() < 500ms) return;
  DiagnosisGroup& group = *watch_->group_;
  const auto now = Clock::now();
  if (now - checked_.load() < time_between_checks(group)) return;
  checked_ = now;

  const std::uint64_t sequence = entry_->ended.load();
  if (sequence == entry_->queued.load()) return;
  // A rank that vanished is the likely cause of the others' failures, so it is named first.
  std::string cause;
  for (const RankState& state : group.neighbours(ranks_)) {
    if (!has_deserted(state, key_, sequence)) continue;
    const OpLogState* op_log = state.op_log(key_);
    if (op_log == nullptr || op_log->failed == 0) {
      cause = describe_rank(state);
      break;
    }
    if (cause.empty()) cause = cat("rank ", state.rank, " gave up: ", op_log->error);
  }
  if (cause.empty()) return;
  const RankState own = recorder_->state();
  const OpLogState* op_log = own.op_log(key_);
  if (op_log == nullptr || !op_log->head || op_log->head->sequence != sequence) return;
  const OpRecord& task = *op_log->head;
  throw PeerError(cat("rank ", own.rank, " is in ",
                      describe_call(task.operation, task.sequence, task.count, task.detail),
                      " of group \"", op_log->group, "\", but ", cause));
}

std::string OpLog::exit_report(int global_rank, bool dead) const {
  if (recorder_ == nullptr) return {};
  auto states = watch_->group_->neighbours({&global_rank, 1});
  if (states.empty()) return {};
  if (!states.front().last_words.empty()) states.front().fate = Fate::exited;
  if (states.front().fate == Fate::alive && !dead) return {};
  if (states.front().fate == Fate::alive) states.front().fate = Fate::dead;
  return cat("\n", describe_rank(states.front()));
}

RoundView::RoundView(const Membership& members, std::vector<std::string> tensor_names)
    : watch_(members.watch), names_(std::move(tensor_names)), ready_in_(names_.size()) {
  if (watch_) probe_ = watch_->watchdog_->recorder().add_reducer([this] { return state(); });
}

RoundView::~RoundView() {
  if (watch_) watch_->watchdog_->recorder().remove_reducer(probe_);
}

void RoundView::plan(std::vector<std::vector<std::size_t>> buckets) {
  const std::lock_guard lock(mutex_);
  buckets_ = std::move(buckets);
}

void RoundView::open(std::optional<std::int64_t> step) {
  launched_.store(0, relaxed);
  step_.store(step.value_or(step_.load(relaxed) + 1), relaxed);
  open_.store(true, relaxed);
  if (watch_) watch_->watchdog_->recorder().step.store(step_.load(relaxed), relaxed);
}

void RoundView::launch(std::size_t bucket) {
  launched_.store(bucket + 1, relaxed);
  if (watch_) watch_->watchdog_->recorder().step.store(step_.load(relaxed), relaxed);
}

RoundState RoundView::state() const {
  RoundState state{step_.load(relaxed), open_.load(relaxed)};
  const std::size_t next = launched_.load(relaxed);
  const std::lock_guard lock(mutex_);
  if (!state.open || next >= buckets_.size()) return state;
  state.bucket = static_cast<std::int64_t>(next);
  for (const std::size_t tensor : buckets_[next]) {
    if (ready_in_[tensor].load(relaxed) == state.step) continue;
    if (++state.lacking_count <= names_shown) state.lacking.push_back(names_[tensor]);
  }
  return state;
}

}  // namespace brigade::trace
