// What a replay found, for people and for programs.
#pragma once

#include <string>

#include "replay.h"

namespace brigade::bench {

struct Report {
  std::string model;
  std::string device;
  int ranks = 0;
  const Profile& profile;
  const ReplayOptions& options;
  Replay replay;
};

std::string as_table(const Report& report);
std::string as_json(const Report& report);

// The results that cannot be told from the fastest, which comes first: the gap between their
// medians is within the larger of the two spreads, or 1%.
std::vector<const SizeResult*> leaders(const Replay& replay);

}  // namespace brigade::bench
