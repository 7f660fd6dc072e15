// Which ranks are certain to wait for each other for ever. These are pure functions.
//
// A rank is at a standstill if every thread that makes its collectives is blocked (core/caller.h).
// Such a rank can go on only when one of its pending operations ends. A set of such ranks is in a
// deadlock if each of their pending operations lacks a rank of the set, which has not queued it.
//
// The ranks' standstills need not be of one moment. The first rank to go on would need an
// operation that another rank has queued since that other rank's standstill, and so would not be
// the first.
#pragma once

#include <vector>

#include "trace/state.h"

namespace brigade::trace {

// The standstills of the ranks that are in a deadlock, or that wait for such a rank.
std::vector<Standstill> deadlocked(std::vector<Standstill> standstills);

}  // namespace brigade::trace
