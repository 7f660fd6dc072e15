#include "trace/deadlock_search.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "core/system.h"
#include "core/text.h"
#include "trace/deadlock.h"

namespace brigade::trace {
namespace {

using namespace std::chrono_literals;

// A thread that has made no collective yet has this long to make the missing one.
constexpr Clock::duration time_before_posting = 4s;
constexpr Clock::duration shortest_period = 200ms;
// What a rank allows the others, beyond a period, to read the verdict before it raises.
constexpr Clock::duration time_to_hear = 1s;

// The board's cells. Each member's standstill follows them.
constexpr int judge_cell = 0;
constexpr int verdict_cell = 1;
constexpr int standstill_cell(int member) { return 2 + member; }

// Whether the same threads are blocked, and each has polled that many times more.
bool have_polled(const callers::Polls& before, const callers::Polls& now, int more) {
  return std::ranges::equal(before, now, [&](const auto& old, const auto& fresh) {
    return old.first == fresh.first && old.second + more <= fresh.second;
  });
}

}  // namespace

void DeadlockSearch::advance(const Report& report) {
  const Clock::duration period = std::max(board_.period, shortest_period);
  observe();
  if (offer_ && Clock::now() - offer_->time >= period) judge();
  if (!own_) return;
  if (own_->id.empty()) {
    // A thread that has not polled since may have been woken, and be waiting for a core or a lock.
    const bool asleep = have_polled(own_->first_polls, own_->polls, 2);
    if (own_->lasted.elapsed() >= time_before_posting && asleep) post();
  } else if (!own_->deadlocked) {
    if (Clock::now() - own_->last_read >= period) look_for_verdict(report);
  } else if (Clock::now() - own_->last_read >= period + time_to_hear) {
    // The others have read the verdict by now, so the store's server may end.
    callers::end_waits(recorder_.rank());
  }
}

void DeadlockSearch::observe() {
  const std::uint64_t progress = recorder_.progress();
  const auto polls = callers::all_blocked(recorder_.rank());
  if (own_ && polls && progress == own_->progress && have_polled(own_->polls, *polls, 0)) {
    own_->polls = *polls;
    return;
  }
  if (own_ && !own_->id.empty()) {
    board_.statuses.post(board_.first_cell + standstill_cell(board_.self), "");
  }
  own_.reset();
  if (polls) own_ = Own{progress, *polls, *polls};
}

void DeadlockSearch::post() {
  const Standstill standstill{random_token(), recorder_.state(), recorder_.ended()};
  if (recorder_.progress() != own_->progress) return;
  board_.statuses.post(board_.first_cell + standstill_cell(board_.self), encode(standstill));
  board_.statuses.post(board_.first_cell + judge_cell, standstill.id);
  own_->id = standstill.id;
  offer_ = {standstill.id, Clock::now()};
}

// If the store does not answer, the offer stands.
void DeadlockSearch::judge() {
  const auto last_offer = board_.statuses.read(std::array{board_.first_cell + judge_cell});
  if (!last_offer) return;
  // Two offers at the same instant can leave the cell unreadable. Then both ranks judge.
  if (!last_offer->front().empty() && last_offer->front() != offer_->id) return offer_.reset();
  std::vector<int> cells(board_.members);
  std::iota(cells.begin(), cells.end(), board_.first_cell + standstill_cell(0));
  const auto notes = board_.statuses.read(cells);
  if (!notes) return;
  offer_.reset();

  std::vector<Standstill> standstills;
  for (const std::string& note : *notes) {
    if (!note.empty()) standstills.push_back(decode<Standstill>(note));
  }
  std::vector<std::string> ids;
  std::vector<int> ranks;
  std::vector<RankState> states;
  for (Standstill& standstill : deadlocked(std::move(standstills))) {
    ids.push_back(standstill.id);
    ranks.push_back(standstill.state.rank);
    states.push_back(std::move(standstill.state));
  }
  if (ids.empty()) return;
  std::ranges::sort(ranks);
  const std::string text =
      cat("a deadlock holds ", describe_ranks(ranks), ", so their waits can never end.\n",
          diagnose(std::move(states)).text);
  board_.statuses.post(board_.first_cell + verdict_cell,
                       Verdict{text, ranks}.encode(join_fields(ids)));
}

void DeadlockSearch::look_for_verdict(const Report& report) {
  const auto notes = board_.statuses.read(std::array{board_.first_cell + verdict_cell});
  own_->last_read = Clock::now();
  if (!notes || notes->front().empty()) return;
  const std::string& note = notes->front();
  if (std::ranges::count(split_fields(note.substr(0, note.find('\n'))), own_->id) == 0) return;
  own_->deadlocked = true;
  const Verdict verdict = Verdict::decode(note);
  callers::mark_deadlocked(recorder_.rank(), verdict.text);  // the report may take a second
  std::string message = report(verdict);
  if (recorder_.progress() != own_->progress) return;
  callers::mark_deadlocked(recorder_.rank(), std::move(message));
}

}  // namespace brigade::trace
