#include "trace/diagnosis_group.h"

#include <brigade/error.h>

#include <algorithm>
#include <array>
#include <map>
#include <numeric>
#include <set>
#include <utility>

#include "core/system.h"
#include "trace/dump_request.h"

namespace brigade::trace {
namespace {

using namespace std::chrono_literals;

// The cells that follow a status store's request_cell.
constexpr int verdict_cell = 1;
constexpr int state_cell(int member) { return 2 + member; }

// How long a live rank may take to answer, beyond the time between its polls.
constexpr Clock::duration answer_time = 3s;
constexpr Clock::duration answer_time_after_loss = 400ms;
constexpr Clock::duration time_for_verdict = 10s;

std::optional<RankState> state_in(const std::string& note) {
  try {
    return note.empty() ? std::nullopt : std::optional(decode(note));
  } catch (const UsageError&) {
    return std::nullopt;
  }
}

bool is_final(Fate fate) { return fate == Fate::left || fate == Fate::exited; }

// The members that gave the same `key`, with their texts. Unlike an all-gather, this does not have
// the store serve every text to every rank.
std::map<int, std::string> meet_alike(Rendezvous& rendezvous, const std::string& key,
                                      const std::string& text) {
  const auto decide = [](std::span<const std::string> all) {
    std::map<std::string, std::vector<std::string>> lists;
    std::vector<std::string> answers;
    for (const std::string& one : all) {
      const auto fields = split_fields(one);
      auto& list = lists[fields.at(0)];
      list.insert(list.end(), {std::to_string(answers.size()), fields.at(1)});
      answers.push_back(fields[0]);
    }
    for (std::string& answer : answers) answer = join_fields(lists[answer]);
    return answers;
  };
  const auto list = split_fields(rendezvous.consult(join_fields(std::array{key, text}), decide));
  std::map<int, std::string> alike;
  for (std::size_t i = 0; i + 1 < list.size(); i += 2) alike[std::stoi(list[i])] = list[i + 1];
  return alike;
}

}  // namespace

DiagnosisGroup::DiagnosisGroup(const Membership& members, Rendezvous& rendezvous, std::string token,
                               const StoreOpener& open_store)
    : token_(std::move(token)), ranks_(members.global_ranks), self_(members.rank) {
  std::ranges::sort(ranks_);
  // The first rank on each host brings the status store. The second meeting keeps it open for the
  // others.
  const int cells = 2 * state_cell(members.size());  // the second half is the board
  const auto own = HostStatusStore::create(token_, cells);
  const Process self = Process::self();
  const std::string& space = self.space;
  std::optional<std::string> address;
  for (const int rank : members.global_ranks) members_.push_back({rank, {}});
  const auto mine = join_fields(std::array{self.encode(), own ? own->address() : ""});
  for (const auto& [member, info] : meet_alike(rendezvous, space, mine)) {
    const auto fields = split_fields(info);
    members_.at(member).process = Process::decode(fields.at(0));
    if (!address) address = fields.at(1);
  }
  host_.statuses = HostStatusStore::open(token_, address.value_or(""), cells);
  host_.period = 20ms;
  for (const auto& [member, has_statuses] :
       meet_alike(rendezvous, space, host_.statuses ? "yes" : "")) {
    if (host_.statuses && !has_statuses.empty()) host_.members.push_back(member);
  }
  if (host_.members.size() == members_.size() || !open_store) return;

  job_.statuses = job_status_store(open_store(), token_);
  // Other hosts learn who this rank is from here, should it never answer.
  job_.statuses->post(state_cell(self_), encode(blank_state(self_, Fate::unknown)));
  job_.members.resize(members_.size());
  std::iota(job_.members.begin(), job_.members.end(), 0);
  // The store sees a thousand polls a second at most, however large the job.
  job_.period = std::max<Clock::duration>(500ms, members.size() * 1ms);
}

void DiagnosisGroup::search_for_deadlock(const Recorder& recorder,
                                         const DeadlockSearch::Report& report) {
  const Scope& scope = job_.statuses ? job_ : host_;
  if (!scope.statuses) return;
  const int size = static_cast<int>(members_.size());
  if (!search_)
    search_.emplace(
        DeadlockSearch::Board{*scope.statuses, state_cell(size), size, self_, scope.period},
        recorder);
  search_->advance(report);
}

std::optional<std::string> DiagnosisGroup::new_request() {
  const std::lock_guard lock(mutex_);
  for (Scope* scope : {&host_, &job_}) {
    if (!scope->statuses || Clock::now() - scope->last_poll < scope->period) continue;
    const auto notes = scope->statuses->read(std::array{request_cell});
    scope->last_poll = Clock::now();
    if (scope->polls_for_verdict > 0) poll_for_verdict(*scope);
    if (!notes || notes->front().empty() || notes->front() == scope->request) continue;
    scope->request = notes->front();
    if (!as_dump_request(scope->request)) {
      scope->polls_for_verdict = static_cast<int>(time_for_verdict / scope->period) + 4;
    }
    if (scope == &host_ && job_.statuses && as_dump_request(host_.request))
      job_.statuses->post(request_cell, host_.request);
    return scope->request;
  }
  return std::nullopt;
}

void DiagnosisGroup::poll_for_verdict(Scope& scope) {
  --scope.polls_for_verdict;
  const auto notes = scope.statuses->read(std::array{verdict_cell});
  if (!notes || !notes->front().starts_with(scope.request)) return;
  scope.polls_for_verdict = 0;
  scope.verdict = Verdict::decode(notes->front());
}

std::optional<Verdict> DiagnosisGroup::new_verdict() {
  const std::lock_guard lock(mutex_);
  return std::exchange((job_.verdict ? job_ : host_).verdict, std::nullopt);
}

void DiagnosisGroup::post(const RankState& state) {
  const std::string note = encode(state);
  for (Scope* scope : {&host_, &job_}) {
    if (scope->statuses) scope->statuses->post(state_cell(self_), note);
  }
}

RankState DiagnosisGroup::blank_state(int member, Fate fate) const {
  const Member& who = members_[member];
  return {.rank = who.rank, .host = who.process.host, .pid = who.process.pid, .fate = fate};
}

Fate DiagnosisGroup::fate_of(int member) const {
  const auto state = members_[member].process.look();
  if (state == Process::State::gone) return Fate::dead;
  return state == Process::State::stopped ? Fate::frozen : Fate::alive;
}

std::vector<Sighting> DiagnosisGroup::sightings() const {
  std::vector<Sighting> sightings;
  for (const int member : host_.members) {
    const Fate fate = member == self_ ? Fate::alive : fate_of(member);
    if (fate != Fate::alive)
      sightings.push_back({members_[member].rank, members_[member].process.pid, fate});
  }
  return sightings;
}

std::vector<RankState> DiagnosisGroup::neighbours(std::span<const int> ranks) {
  std::vector<RankState> states;
  for (const int member : host_.members) {
    if (member == self_ || !std::ranges::binary_search(ranks, members_[member].rank)) continue;
    // A rank posts its last state before it ends, so the process is looked at first.
    const Fate fate = fate_of(member);
    const auto notes = host_.statuses->read(std::array{state_cell(member)});
    RankState state = state_in(notes ? notes->front() : "").value_or(blank_state(member, fate));
    if (!is_final(state.fate)) state.fate = fate;
    states.push_back(std::move(state));
  }
  return states;
}

// One rank's part in a status request.
class DiagnosisGroup::StatusRequest {
 public:
  StatusRequest(DiagnosisGroup& group, Scope& scope, const Pause& pause, std::optional<Loss> loss)
      : group_(group),
        scope_(scope),
        pause_(pause),
        loss_(loss),
        window_(loss ? answer_time_after_loss + scope.period : answer_time + 2 * scope.period) {}

  // Nothing, if the status store goes out of reach.
  std::optional<Finding> run() {
    if (!scope_.statuses || !look()) return std::nullopt;
    const std::string old_verdict = verdict_;
    if (request_.empty() || as_dump_request(request_) || verdict_.starts_with(request_)) lead();
    // The second leader is for when the first has died or frozen.
    for (const auto start = Clock::now(); Clock::now() - start < 4 * window_;) {
      if (!pause_(scope_.period / (loss_ ? 5 : 1)) || !look()) return std::nullopt;
      if (request_ == own_request_) {
        if (!collect()) return std::nullopt;
        if (unanswered_.empty() || Clock::now() - asked_ > window_) return conclude();
      } else if (verdict_ != old_verdict && !verdict_.empty()) {
        return Finding{Verdict::decode(verdict_), false};
      } else if (Clock::now() - asked_ > 2 * window_) {
        lead();
      }
    }
    return std::nullopt;
  }

 private:
  bool look() {
    const auto notes = scope_.statuses->read(std::array{request_cell, verdict_cell});
    if (!notes) return false;
    request_ = notes->front();
    verdict_ = notes->back();
    return true;
  }

  void lead() {
    own_request_ = random_token();
    asked_ = Clock::now();
    unanswered_ = scope_.members;
    states_.clear();
    for (std::size_t member = 0; member < group_.members_.size(); ++member) {
      states_.push_back(group_.blank_state(static_cast<int>(member), Fate::unknown));
    }
    scope_.statuses->post(request_cell, own_request_);
  }

  // There is no need to wait for a rank that a neighbour has found dead or frozen.
  bool collect() {
    std::vector<int> cells;
    for (const int member : unanswered_) cells.push_back(state_cell(member));
    const auto notes = scope_.statuses->read(cells);
    if (!notes) return false;
    for (std::size_t i = 0; i < unanswered_.size(); ++i) {
      RankState& state = states_[unanswered_[i]];
      if (auto posted = state_in((*notes)[i])) state = std::move(*posted);
      if (state.inquiry != own_request_) {
        state.sightings.clear();
        if (!is_final(state.fate)) state.fate = Fate::silent;
      }
      for (const Sighting& sighting : state.sightings) sighted_.insert(sighting.rank);
    }
    std::erase_if(unanswered_, [&](int member) {
      return states_[member].fate != Fate::silent || sighted_.contains(states_[member].rank);
    });
    return true;
  }

  Finding conclude() {
    // A rank that closes its connections and lives on answers, or has left its last state.
    for (RankState& state : states_) {
      if (loss_ && loss_->peer == state.rank && state.fate == Fate::silent) state.fate = Fate::dead;
    }
    Finding finding{diagnose(std::move(states_)), true};
    scope_.statuses->post(verdict_cell, finding.verdict.encode(own_request_));
    return finding;
  }

  DiagnosisGroup& group_;
  Scope& scope_;
  const Pause& pause_;
  const std::optional<Loss> loss_;
  const Clock::duration window_;
  std::string request_;  // the store's request and verdict, at the last poll
  std::string verdict_;
  std::string own_request_ = "none";
  Clock::time_point asked_ = Clock::now();
  std::vector<int> unanswered_;
  std::set<int> sighted_;
  std::vector<RankState> states_;
};

DiagnosisGroup::Finding DiagnosisGroup::ask_why(const std::function<RankState()>& own_state,
                                                const Pause& pause, std::optional<Loss> loss) {
  if (auto finding = StatusRequest(*this, job_, pause, loss).run()) return *finding;
  auto finding = StatusRequest(*this, host_, pause, loss).run();
  if (!finding) finding = {diagnose({own_state()}), true};
  if (host_.members.size() == members_.size() || finding->verdict.text.empty()) return *finding;
  finding->verdict.text +=
      job_.statuses
          ? cat("\nOnly this host's ranks could be asked, as the job's store does not answer.",
                " Its server (rank 0, or the launcher) is dead, frozen or cut off.")
          : "\nOnly this host's ranks could be asked, as the job has no store. `brigade "
            "trace` merges the dumps of all hosts.";
  return *finding;
}

}  // namespace brigade::trace
