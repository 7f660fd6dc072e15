// A value that each layer keeps a copy of. Any thread may call its const methods.
#pragma once

#include <brigade/error.h>

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "core/log.h"
#include "core/wait.h"

namespace brigade {

namespace trace {
class Watch;
}  // namespace trace

// Who a rank is within its group: what every layer needs to wait, and to word its errors.
struct Membership {
  std::string name = "world";
  int rank = 0;                     // within the group
  std::vector<int> global_ranks{};  // of every member, in the group's order
  WaitPolicy wait_policy{};
  Log log{};
  std::shared_ptr<trace::Watch> watch{};  // null until the group is watched
  // Says which member on this host has died or exited, as a sentence. Empty if none has.
  std::function<std::string()> liveness_check{};

  // A check for one wait. It throws a PeerError that begins with `opening` once a member is gone.
  std::function<void()> watch_for_deaths(std::string opening) const;
  // For a wait during set-up, which no member can finish before the others have come.
  WaitPolicy meeting_policy() const;
  // For set-up that has failed in a way that a death would explain. If a member is gone, or goes
  // within a moment, this throws the PeerError that names it.
  void suspect_death() const;
  // Runs a step of set-up. If that loses a connection, the error names the member that is gone.
  template <class Step>
  auto while_meeting(const Step& step) const {
    try {
      return step();
    } catch (const PeerError&) {
      suspect_death();
      throw;
    }
  }
  // 'rank 2 is in barrier #7 of group "world", but ' and the trouble.
  std::string describe_stall(std::string_view operation, const std::string& trouble) const {
    return cat(describe(rank), " is in ", operation, " of group \"", name, "\", but ", trouble);
  }
  // 'rank 2 is opening a channel of group "world", but ' and the trouble.
  std::string describe_set_up(const std::string& trouble) const;

  int size() const { return static_cast<int>(global_ranks.size()); }

  // Some of the members, this one among them, as a group of their own.
  Membership part(std::span<const int> members) const {
    Membership result{name, 0, {}, wait_policy, log, watch, liveness_check};
    for (const int member : members) {
      if (member == rank) result.rank = result.size();
      result.global_ranks.push_back(global_ranks.at(member));
    }
    return result;
  }

  // Messages give global ranks, which are the ones that users know.
  std::string describe(std::span<const int> members) const {
    std::vector<int> global;
    for (const int member : members) global.push_back(global_ranks.at(member));
    return describe_ranks(global);
  }
  std::string describe(int member) const { return describe({&member, 1}); }
};

}  // namespace brigade
