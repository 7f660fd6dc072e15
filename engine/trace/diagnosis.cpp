// Each op log with an unfinished task is a wait. A wait points to the ranks that it lacks, and such
// a rank points on to the waits that it is in itself. The ranks that point nowhere are the roots.
#include "trace/diagnosis.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <limits>
#include <map>
#include <set>
#include <unordered_map>
#include <utility>

#include "core/text.h"

namespace brigade::trace {
namespace {

constexpr std::size_t most_waits = 6;
constexpr std::size_t most_lines_on_ranks = 4;  // for each wait
// A rank that lives this long after an error has got over it.
constexpr Time survived = std::chrono::nanoseconds(std::chrono::minutes(5)).count();
constexpr int no_root = std::numeric_limits<int>::max();

// A verb phrase, for one rank and for several.
struct Phrase {
  std::string one;
  std::string many;
  auto operator<=>(const Phrase&) const = default;
};

Phrase is(const std::string& rest) { return {"is " + rest, "are " + rest}; }
Phrase has(const std::string& rest) { return {"has " + rest, "have " + rest}; }

std::string first_line(const std::string& text) { return text.substr(0, text.find('\n')); }

std::string describe_task(const OpRecord& task) {
  const auto name = cat(task.operation, " #", task.sequence);
  return task.bucket < 0 ? name : cat(name, " (bucket ", task.bucket, ", step ", task.step, ")");
}

std::string describe_place(const OpLogState& op_log, const OpRecord& task) {
  return cat(describe_task(task), " of group \"", op_log.group, "\"");
}

// An open round says the most, and of those the one that is still short of a gradient.
Phrase activity(const RankState& state) {
  const auto round = std::ranges::max_element(state.rounds, {}, [](const RoundState& round) {
    return std::tuple(round.open, round.lacking_count > 0, round.step);
  });
  if (round == state.rounds.end()) return is("alive, outside any collective.");
  if (round->step == 0) return is("alive, before the first backward.");
  if (!round->open) return is(cat("alive, outside backward, after step ", round->step, "."));

  const auto place = cat("alive, in backward of step ", round->step, ".");
  if (round->lacking.empty()) return is(place);
  std::string names;
  for (const auto& name : round->lacking) names += cat(names.empty() ? "" : ", ", name);
  if (round->lacking_count > round->lacking.size()) {
    names += cat(" and ", round->lacking_count - round->lacking.size(), " more");
  }
  const auto lack = cat(" bucket ", round->bucket, " still lacks ", names, ".");
  return {cat("is ", place, " Its", lack), cat("are ", place, " Their", lack)};
}

Phrase condition(const RankState& state) {
  switch (state.fate) {
    case Fate::alive:
      return activity(state);
    case Fate::left:
      return has("destroyed the process group.");
    case Fate::exited:
      return has(state.last_words.empty() ? "exited."
                                          : "exited after raising " + first_line(state.last_words));
    case Fate::dead:
      return has("died.");
    case Fate::frozen:
      return is("frozen: stopped by a signal or a debugger.");
    case Fate::silent:
      return is("not answering: dead, frozen, or cut off from the network.");
    case Fate::unknown:
      break;
  }
  return has("not been heard from.");
}

std::string sentence(std::span<const RankState* const> states, const Phrase& phrase) {
  std::vector<int> ranks;
  for (const RankState* state : states) ranks.push_back(state->rank);
  const RankState& first = *states.front();
  const bool one_host = !first.host.empty() && std::ranges::all_of(states, [&](const auto* state) {
    return state->host == first.host;
  });
  std::string text = describe_ranks(ranks);
  if (one_host) {
    text += cat(" (host ", first.host, ranks.size() == 1 ? cat(", pid ", first.pid) : "", ")");
  }
  return cat(text, " ", ranks.size() == 1 ? phrase.one : phrase.many);
}

bool has_finished(const OpLogState* op_log, std::uint64_t sequence) {
  return op_log != nullptr && (op_log->head ? op_log->head->sequence : op_log->queued) > sequence;
}

struct Wait {
  const OpLogState* op_log = nullptr;  // as seen by the rank that is furthest back in it
  const OpRecord* task = nullptr;
  int rank = 0;
  double waited = 0;
  Time given_up = 0;  // by the first rank to do so
  std::vector<int> absent{};
  std::string mismatch{};
  int distance = no_root;  // in waits, to a root
  bool relevant = false;
};

class Analysis {
 public:
  explicit Analysis(std::vector<RankState> states) {
    for (RankState& state : states) states_[state.rank] = std::move(state);
    believe_sightings();
    find_waits();
    follow_waits();
    measure_distances();
  }

  Verdict verdict() {
    std::vector<const Wait*> waits;
    for (const auto& [key, wait] : waits_) {
      if (wait.relevant) waits.push_back(&wait);
    }
    // The nearest to a root are kept, and are told last.
    std::ranges::stable_sort(waits, {},
                             [](const Wait* w) { return std::pair(w->distance, -w->waited); });
    std::vector<std::string> lines;
    if (waits.size() > most_waits) {
      lines.push_back(cat(waits.size() - most_waits, " more operations wait, besides these."));
    }
    for (std::size_t i = std::min(waits.size(), most_waits); i-- > 0;) tell(*waits[i], lines);

    std::set<int> roots;
    std::set<int> circular;
    for (const Wait* wait : waits) {
      for (const int rank : wait->absent) {
        if (busy_in(rank, *wait) == nullptr) roots.insert(rank);
        if (wait->distance == no_root) circular.insert(rank);
      }
    }
    Verdict result{{}, {roots.begin(), roots.end()}};
    if (!roots.empty() && waits.back()->distance > 0 && circular.empty()) {
      lines.push_back(cat("These waits lead back to ", describe_ranks(result.culprits), "."));
    }
    if (!circular.empty()) {
      lines.push_back(cat("This is a deadlock of ",
                          describe_ranks(std::vector(circular.begin(), circular.end())),
                          ". Every rank must make the same calls in the same order."));
    }
    for (const auto& line : lines) result.text += cat(result.text.empty() ? "" : "\n", line);
    return result;
  }

 private:
  RankState& state_of(int rank) {
    return states_.try_emplace(rank, RankState{.rank = rank, .fate = Fate::unknown}).first->second;
  }

  // A rank's own word counts for more, if it is the later one.
  void believe_sightings() {
    for (const auto& [rank, witness] : states_) {
      for (const Sighting& sighting : witness.sightings) {
        RankState& seen = state_of(sighting.rank);
        const bool unheard = seen.fate == Fate::silent || seen.fate == Fate::unknown;
        if (!unheard && (seen.fate != Fate::alive || seen.time > witness.time)) continue;
        seen.host = witness.host;
        seen.pid = sighting.pid;
        seen.fate = sighting.fate;
      }
    }
  }

  // The old state of a rank that is gone says nothing of what it waits for now.
  void find_waits() {
    for (const auto& [rank, state] : states_) {
      for (const OpLogState& op_log : state.lanes) {
        op_logs_[op_log.key][rank] = &op_log;
        if (!op_log.head || (state.fate != Fate::alive && op_log.failed == 0)) continue;
        if (op_log.failed != 0 && state.fate == Fate::alive &&
            state.time - op_log.failed > survived)
          continue;
        Wait& wait = waits_[op_log.key];
        if (wait.task == nullptr || op_log.head->sequence < wait.task->sequence) {
          wait.op_log = &op_log;
          wait.task = &*op_log.head;
          wait.rank = rank;
        }
        wait.waited = std::max(wait.waited, op_log.waited);
        if (op_log.failed != 0 && (wait.given_up == 0 || op_log.failed < wait.given_up)) {
          wait.given_up = op_log.failed;
        }
        if (op_log.started > op_log.head->sequence) waits_of_[rank].push_back(&wait);
      }
    }
  }

  const OpLogState* op_log_of(int rank, const Wait& wait) {
    const auto& lanes = op_logs_[wait.op_log->key];
    const auto found = lanes.find(rank);
    return found == lanes.end() ? nullptr : found->second;
  }

  static bool came_too_late(const OpLogState* op_log, const Wait& wait) {
    return op_log != nullptr && op_log->head && wait.given_up != 0 &&
           op_log->head->queued > wait.given_up;
  }

  // The other wait that keeps a rank from this one.
  Wait* busy_in(int rank, const Wait& wait) {
    for (Wait* other : waits_of_[rank]) {
      if (other != &wait) return other;
    }
    return nullptr;
  }

  void examine(Wait& wait) {
    const OpRecord& task = *wait.task;
    std::vector<int> unknown;
    for (const int rank : ranks_in(wait.op_log->ranks)) {
      const OpLogState* op_log = op_log_of(rank, wait);
      if (has_finished(op_log, task.sequence)) continue;
      const Fate fate = state_of(rank).fate;
      const bool arrived =
          op_log != nullptr && op_log->started > task.sequence && !came_too_late(op_log, wait);
      if (!arrived || (fate != Fate::alive && op_log->failed == 0)) {
        (fate == Fate::unknown ? unknown : wait.absent).push_back(rank);
      }
      if (op_log == nullptr || !op_log->head || op_log->pair || !wait.mismatch.empty()) continue;
      const auto call = [](const OpRecord& t) {
        return describe_call(t.operation, t.sequence, t.count, t.detail);
      };
      const OpRecord& theirs = *op_log->head;
      const bool same = theirs.operation == task.operation && theirs.detail == task.detail &&
                        (theirs.count == task.count || task.detail.ends_with(uneven));
      if (theirs.sequence == task.sequence && !same) {
        wait.mismatch = cat("rank ", wait.rank, " is in ", call(task), ", but rank ", rank,
                            " is in ", call(theirs), ".");
      }
    }
    if (wait.absent.empty() && wait.mismatch.empty()) wait.absent = unknown;
  }

  // Healthy groups have tasks under way too. Only the long waits count, and what they lead to.
  void follow_waits() {
    double longest = 0;
    for (const auto& [key, wait] : waits_) longest = std::max(longest, wait.waited);
    std::deque<Wait*> queue;
    const auto visit = [&](Wait* wait) {
      if (!std::exchange(wait->relevant, true)) queue.push_back(wait);
    };
    for (auto& [key, wait] : waits_) {
      if (wait.given_up != 0 || wait.waited >= longest / 2) visit(&wait);
    }
    for (auto& [rank, waits] : waits_of_) {
      std::ranges::stable_sort(waits, std::greater{}, &Wait::waited);
    }
    for (; !queue.empty(); queue.pop_front()) {
      Wait& wait = *queue.front();
      examine(wait);
      for (const int rank : wait.absent) {
        if (Wait* next = busy_in(rank, wait)) visit(next);
      }
    }
  }

  void measure_distances() {
    std::unordered_map<const Wait*, std::vector<Wait*>> behind;
    std::deque<Wait*> queue;
    for (auto& [key, wait] : waits_) {
      if (!wait.relevant) continue;
      if (wait.absent.empty() || !wait.mismatch.empty()) wait.distance = 0;
      for (const int rank : wait.absent) {
        const Wait* next = busy_in(rank, wait);
        if (next == nullptr) wait.distance = 0;
        behind[next].push_back(&wait);
      }
      if (wait.distance == 0) queue.push_back(&wait);
    }
    for (; !queue.empty(); queue.pop_front()) {
      for (Wait* wait : behind[queue.front()]) {
        if (wait->distance != no_root) continue;
        wait->distance = queue.front()->distance + 1;
        queue.push_back(wait);
      }
    }
  }

  Phrase excuse(int rank, const Wait& wait) {
    const RankState& state = state_of(rank);
    const OpLogState* op_log = op_log_of(rank, wait);
    if (const Wait* other = busy_in(rank, wait)) {
      return is(cat("busy in ", describe_place(*other->op_log, *other->task), "."));
    }
    if (came_too_late(op_log, wait)) return has("come only after the others had given up.");
    if (op_log != nullptr && op_log->failed != 0)
      return has("given up: " + first_line(op_log->error));
    if (state.fate != Fate::alive || op_log == nullptr) return condition(state);
    if (op_log->closed) return has("closed that channel.");
    if (op_log->queued > wait.task->sequence) {
      return has("queued it, but the work ahead of it on the stream has not finished.");
    }
    return condition(state);
  }

  void tell(const Wait& wait, std::vector<std::string>& lines) {
    const auto place = cat(describe_place(*wait.op_log, *wait.task), " (",
                           describe_ranks(ranks_in(wait.op_log->ranks)), ")");
    const double seconds =
        wait.waited < 10 ? std::round(wait.waited * 10) / 10 : std::round(wait.waited);
    if (!wait.mismatch.empty()) {
      lines.push_back(
          cat("The ranks of group \"", wait.op_log->group, "\" are out of step: ", wait.mismatch));
      if (wait.absent.empty()) return;
    }
    if (wait.op_log->pair && ranks_in(wait.op_log->ranks).size() == 1) {
      lines.push_back(cat(place, " has waited ", seconds, " s for any rank to send."));
      return;
    }
    if (wait.absent.empty()) {
      lines.push_back(cat(place, " has waited ", seconds, " s, though every rank has joined it."));
      lines.push_back(wait.given_up != 0
                          ? first_to_give_up(wait)
                          : cat("Its data is not getting through ", wait.op_log->carrier,
                                ". Suspect the network or the device."));
      return;
    }
    lines.push_back(
        cat(place, " has waited ", seconds, " s for ", describe_ranks(wait.absent), "."));

    // Ranks with the same excuse share a line. A root outranks a rank that is only held up.
    std::map<std::pair<bool, Phrase>, std::vector<const RankState*>> alike;
    for (const int rank : wait.absent) {
      if (!told_.insert(rank).second) continue;
      alike[{busy_in(rank, wait) != nullptr, excuse(rank, wait)}].push_back(&state_of(rank));
    }
    std::size_t count = 0;
    for (const auto& [kind, states] : alike) {
      if (++count > most_lines_on_ranks) break;
      lines.push_back(sentence(states, kind.second));
    }
  }

  std::string first_to_give_up(const Wait& wait) {
    std::string line;
    for (const auto& [rank, op_log] : op_logs_[wait.op_log->key]) {
      if (op_log->failed != wait.given_up) continue;
      const RankState* state = &state_of(rank);
      line = sentence({&state, 1}, has("given up: " + first_line(op_log->error)));
    }
    return line;
  }

  std::map<int, RankState> states_;
  std::unordered_map<std::string, std::unordered_map<int, const OpLogState*>> op_logs_;
  std::map<std::string, Wait> waits_;
  std::unordered_map<int, std::vector<Wait*>> waits_of_;  // longest first
  std::set<int> told_;
};

}  // namespace

std::string Verdict::encode(const std::string& addressee) const {
  return cat(addressee, "\n", encode_runs(culprits), "\n", text);
}

Verdict Verdict::decode(const std::string& note) {
  const std::size_t ranks = note.find('\n') + 1;
  const std::size_t text = note.find('\n', ranks) + 1;
  return {note.substr(text), decode_runs(note.substr(ranks, text - ranks))};
}

Verdict diagnose(std::vector<RankState> states) { return Analysis(std::move(states)).verdict(); }

std::string describe_rank(const RankState& state) {
  const RankState* one = &state;
  return sentence({&one, 1}, condition(state));
}

bool has_deserted(const RankState& state, const std::string& key, std::uint64_t sequence) {
  const OpLogState* op_log = state.op_log(key);
  if (has_finished(op_log, sequence)) return false;
  if (state.fate == Fate::dead || (op_log != nullptr && op_log->failed != 0)) return true;
  // What a rank queued before it left may still be on its way.
  const bool gone = state.fate == Fate::left || state.fate == Fate::exited;
  return gone && (op_log == nullptr || op_log->queued <= sequence);
}

}  // namespace brigade::trace
