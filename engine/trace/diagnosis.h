// From the ranks' states to the cause of a hang. The watchdog and `brigade trace` share this code.
//
// These are pure functions.
#pragma once

#include <string>
#include <vector>

#include "trace/state.h"

namespace brigade::trace {

struct Verdict {
  std::string text;           // a few lines; empty if no task is unfinished
  std::vector<int> culprits;  // the ranks at the roots of the waits, in order

  // As a note for a status store. The note's first line is `addressee`, which says what the verdict
  // answers: a status request, or some standstills.
  std::string encode(const std::string& addressee) const;
  static Verdict decode(const std::string& note);
};

// A rank that an op log names and that has no state here counts as unknown. The work is linear in
// the size of the states and of the groups, and the text has a bounded number of lines.
Verdict diagnose(std::vector<RankState> states);

// "rank 5 (host n2, pid 4411) has died."
std::string describe_rank(const RankState& state);

// Whether that rank is certain never to do its part in task `sequence` of the op log with this
// key.
bool has_deserted(const RankState& state, const std::string& key, std::uint64_t sequence);

}  // namespace brigade::trace
