// Which ranks are certain to wait for each other for ever. These are pure functions.
//
// A rank is at a standstill if every thread that makes its collectives is blocked (core/caller.h).
// It can then go on only when one of its pending operations ends. Some such ranks are in a deadlock
// if each of their pending operations lacks one of them, which has not queued it.
//
// The ranks' standstills need not be of one moment. The first of them to go on would need an
// operation that another has queued since its own standstill, and so would not be the first.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "trace/state.h"

namespace brigade::trace {

struct Standstill {
  std::string id;  // tells it from every other
  RankState state;
  std::map<int, std::uint64_t> ended;  // how many tasks of each op log have, by the log's id

  std::string encode() const;
  // Throws a UsageError for any other text.
  static Standstill decode(std::string_view note);
};

// Those of the ranks that are in a deadlock, or wait for one that is.
std::vector<Standstill> deadlocked(std::vector<Standstill> standstills);

}  // namespace brigade::trace
