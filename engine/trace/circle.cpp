#include "trace/circle.h"

#include <brigade/error.h>

#include <algorithm>
#include <array>
#include <map>
#include <numeric>
#include <set>

#include "core/system.h"
#include "trace/diagnosis.h"
#include "trace/recorder.h"

namespace brigade::trace {
namespace {

using namespace std::chrono_literals;

// The places of a board.
constexpr int inquiry_place = 0;
constexpr int verdict_place = 1;
constexpr int state_place(int member) { return 2 + member; }

// How long a live rank may take to answer, beyond the time between its looks.
constexpr Clock::duration answer_time = 3s;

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

Circle::Circle(const Membership& members, Rendezvous& rendezvous, std::string token,
               const StoreOpener& open_store)
    : token_(std::move(token)), ranks_(members.global_ranks), self_(members.rank) {
  std::ranges::sort(ranks_);
  // The first rank on each host brings the board. The second meeting keeps it open for the others.
  const int places = state_place(members.size());
  const auto own = HostBoard::create(token_, places);
  const Process self = Process::self();
  const std::string& space = self.space;
  std::optional<std::string> address;
  for (const int rank : members.global_ranks) members_.push_back({rank, {}});
  const auto mine = join_fields(std::array{self.encode(), own ? own->address() : ""});
  for (const auto& [member, greeting] : meet_alike(rendezvous, space, mine)) {
    const auto fields = split_fields(greeting);
    members_.at(member).process = Process::decode(fields.at(0));
    if (!address) address = fields.at(1);
  }
  host_.board = HostBoard::open(token_, address.value_or(""), places);
  host_.period = 20ms;
  for (const auto& [member, has_board] : meet_alike(rendezvous, space, host_.board ? "yes" : "")) {
    if (host_.board && !has_board.empty()) host_.members.push_back(member);
  }
  if (host_.members.size() == members_.size() || !open_store) return;

  job_.board = store_board(open_store(), token_);
  // Other hosts learn who this rank is from here, should it never answer.
  job_.board->post(state_place(self_), encode(blank(self_, Fate::unknown)));
  job_.members.resize(members_.size());
  std::iota(job_.members.begin(), job_.members.end(), 0);
  // The store sees a thousand looks a second at most, however large the job.
  job_.period = std::max<Clock::duration>(500ms, members.size() * 1ms);
}

std::optional<std::string> Circle::new_inquiry() {
  const std::lock_guard lock(mutex_);
  for (Forum* forum : {&host_, &job_}) {
    if (!forum->board || Clock::now() - forum->looked < forum->period) continue;
    const auto notes = forum->board->read(std::array{inquiry_place});
    forum->looked = Clock::now();
    if (!notes || notes->front().empty() || notes->front() == forum->seen) continue;
    return forum->seen = notes->front();
  }
  return std::nullopt;
}

void Circle::post(const RankState& state) {
  const std::string note = encode(state);
  for (Forum* forum : {&host_, &job_}) {
    if (forum->board) forum->board->post(state_place(self_), note);
  }
}

RankState Circle::blank(int member, Fate fate) const {
  const Member& who = members_[member];
  return {.rank = who.rank, .host = who.process.host, .pid = who.process.pid, .fate = fate};
}

Fate Circle::look_at(int member) const {
  const auto state = members_[member].process.look();
  if (state == Process::State::gone) return Fate::dead;
  return state == Process::State::stopped ? Fate::frozen : Fate::alive;
}

std::vector<Sighting> Circle::sightings() const {
  std::vector<Sighting> sightings;
  for (const int member : host_.members) {
    const Fate fate = member == self_ ? Fate::alive : look_at(member);
    if (fate != Fate::alive)
      sightings.push_back({members_[member].rank, members_[member].process.pid, fate});
  }
  return sightings;
}

std::vector<RankState> Circle::neighbours(std::span<const int> ranks) {
  std::vector<RankState> states;
  for (const int member : host_.members) {
    if (member == self_ || !std::ranges::binary_search(ranks, members_[member].rank)) continue;
    // A rank posts its last state before it ends, so the process is looked at first.
    const Fate fate = look_at(member);
    const auto notes = host_.board->read(std::array{state_place(member)});
    RankState state = state_in(notes ? notes->front() : "").value_or(blank(member, fate));
    if (!is_final(state.fate)) state.fate = fate;
    states.push_back(std::move(state));
  }
  return states;
}

// One rank's part in an inquiry.
class Circle::Inquiry {
 public:
  Inquiry(Circle& circle, Forum& forum, const Pause& pause)
      : circle_(circle), forum_(forum), pause_(pause), window_(answer_time + 2 * forum.period) {}

  // Nothing, if the board goes out of reach.
  std::optional<Finding> run() {
    if (!forum_.board || !look()) return std::nullopt;
    const std::string old_verdict = verdict_;
    if (current_.empty() || verdict_.starts_with(current_)) lead();
    // The second leader is for when the first has died or frozen.
    for (const auto start = Clock::now(); Clock::now() - start < 4 * window_;) {
      if (!pause_(forum_.period) || !look()) return std::nullopt;
      if (current_ == own_) {
        if (!collect()) return std::nullopt;
        if (unheard_.empty() || Clock::now() - asked_ > window_) return conclude();
      } else if (verdict_ != old_verdict && !verdict_.empty()) {
        return Finding{verdict_.substr(verdict_.find('\n') + 1), false};
      } else if (Clock::now() - asked_ > 2 * window_) {
        lead();
      }
    }
    return std::nullopt;
  }

 private:
  bool look() {
    const auto notes = forum_.board->read(std::array{inquiry_place, verdict_place});
    if (!notes) return false;
    current_ = notes->front();
    verdict_ = notes->back();
    return true;
  }

  void lead() {
    own_ = random_token();
    asked_ = Clock::now();
    unheard_ = forum_.members;
    states_.clear();
    for (std::size_t member = 0; member < circle_.members_.size(); ++member) {
      states_.push_back(circle_.blank(static_cast<int>(member), Fate::unknown));
    }
    forum_.board->post(inquiry_place, own_);
  }

  // There is no need to wait for a rank that a neighbour has found dead or frozen.
  bool collect() {
    std::vector<int> places;
    for (const int member : unheard_) places.push_back(state_place(member));
    const auto notes = forum_.board->read(places);
    if (!notes) return false;
    for (std::size_t i = 0; i < unheard_.size(); ++i) {
      RankState& state = states_[unheard_[i]];
      if (auto posted = state_in((*notes)[i])) state = std::move(*posted);
      if (state.inquiry != own_) {
        state.sightings.clear();
        if (!is_final(state.fate)) state.fate = Fate::silent;
      }
      for (const Sighting& sighting : state.sightings) sighted_.insert(sighting.rank);
    }
    std::erase_if(unheard_, [&](int member) {
      return states_[member].fate != Fate::silent || sighted_.contains(states_[member].rank);
    });
    return true;
  }

  Finding conclude() {
    Finding finding{diagnose(std::move(states_)).text, true};
    forum_.board->post(verdict_place, cat(own_, "\n", finding.text));
    return finding;
  }

  Circle& circle_;
  Forum& forum_;
  const Pause& pause_;
  const Clock::duration window_;
  std::string current_;  // the board's inquiry and verdict, at the last look
  std::string verdict_;
  std::string own_ = "none";
  Clock::time_point asked_ = Clock::now();
  std::vector<int> unheard_;
  std::set<int> sighted_;
  std::vector<RankState> states_;
};

Circle::Finding Circle::inquire(const std::function<RankState()>& own_state, const Pause& pause) {
  if (auto finding = Inquiry(*this, job_, pause).run()) return *finding;
  auto finding = Inquiry(*this, host_, pause).run();
  if (!finding) finding = {diagnose({own_state()}).text, true};
  if (host_.members.size() == members_.size() || finding->text.empty()) return *finding;
  finding->text +=
      job_.board
          ? cat("\nOnly this host's ranks could be asked, as the job's store does not answer.",
                " Its server (rank 0, or the launcher) is dead, frozen or cut off.")
          : "\nOnly this host's ranks could be asked, as the job has no store. `brigade "
            "trace` merges the dumps of all hosts.";
  return *finding;
}

}  // namespace brigade::trace
