#include "trace/deadlock.h"

#include <algorithm>
#include <set>
#include <utility>

namespace brigade::trace {
namespace {

std::uint64_t ended_in(const Standstill& rank, const OpLogState& op_log) {
  const auto found = rank.ended.find(op_log.id);
  return found == rank.ended.end() ? op_log.queued : found->second;
}

// A send or a receive that nobody waits for counts too.
bool is_pending(const Standstill& rank, const OpLogState& op_log) {
  return !op_log.closed && op_log.failed == 0 && ended_in(rank, op_log) < op_log.queued;
}

// Whether the rank has yet to queue its part of the task with that number.
bool is_absent(const Standstill& rank, const std::string& key, std::uint64_t sequence) {
  const OpLogState* op_log = rank.state.op_log(key);
  if (op_log == nullptr) return true;
  if (op_log->closed || op_log->failed != 0) return false;  // the task fails for that reason
  // Tags match a pair's messages in any order, so any that is pending may be the one.
  return op_log->queued <= sequence && !(op_log->pair && is_pending(rank, *op_log));
}

// Finds the ranks that may go on, if all ranks but the `suspects` may.
class Sieve {
 public:
  explicit Sieve(const std::vector<Standstill>& suspects) {
    for (const Standstill& rank : suspects) suspects_[rank.state.rank] = &rank;
  }

  bool may_go_on(const Standstill& rank) {
    bool waits = false;
    for (const OpLogState& op_log : rank.state.lanes) {
      if (!is_pending(rank, op_log)) continue;
      if (!is_stuck(op_log, ended_in(rank, op_log))) return true;
      waits = true;
    }
    return !waits;
  }

 private:
  // A rank that has the task pending is not absent from it, so the answer is the same for all such.
  bool is_stuck(const OpLogState& op_log, std::uint64_t sequence) {
    const auto [known, is_new] = stuck_.try_emplace({op_log.key, sequence});
    if (!is_new) return known->second;
    return known->second = std::ranges::any_of(ranks_in(op_log.ranks), [&](int rank) {
             const auto suspect = suspects_.find(rank);
             return suspect != suspects_.end() && is_absent(*suspect->second, op_log.key, sequence);
           });
  }

  std::map<int, const Standstill*> suspects_;
  std::map<std::pair<std::string, std::uint64_t>, bool> stuck_;
};

}  // namespace

std::vector<Standstill> deadlocked(std::vector<Standstill> standstills) {
  while (true) {
    std::set<int> free;
    Sieve sieve(standstills);
    for (const Standstill& rank : standstills) {
      if (sieve.may_go_on(rank)) free.insert(rank.state.rank);
    }
    if (free.empty()) return standstills;
    std::erase_if(standstills, [&](const auto& rank) { return free.contains(rank.state.rank); });
  }
}

}  // namespace brigade::trace
