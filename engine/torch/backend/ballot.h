// How the ranks agree on a group's next operation while a callback holds up some of them (queue.h).
//
// A rank that is free to start the operation at a position just starts it. It says which one that
// was only if it then has to wait, so a healthy job without slow callbacks never comes here. A rank
// that is held up offers what it could run instead, and then starts nothing until it has read a
// choice: that of a rank which has started, or else rank 0's, which picks what all have offered.
// The two cannot both exist, since a rank that started by itself has made no offer. Clocks decide
// only how soon a choice is known.
//
// It never throws. If the store is out of reach there is no choice, and the queue's wait ends at
// its deadline.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "trace/status_store.h"

namespace brigade::backend {

// Operations are numbered from 1 as they start.
using Position = std::uint64_t;
// Operations that keep their order in any case, and have the same name on every rank: those that no
// callback issued, or those of the callbacks of one future.
using Origin = std::uint64_t;

// For one thread at a time.
class Ballot {
 public:
  struct Offer {
    std::vector<Origin> origins;  // whose next operation this rank has, the earliest first
    bool held = true;             // false if nothing holds up the first of them any more
  };

  Ballot(std::unique_ptr<trace::StatusStore> statuses, int rank, int size)
      : statuses_(std::move(statuses)), rank_(rank), size_(size) {}

  // Whether a rank was held up shortly before this position, so that others may be again.
  bool is_in_use(Position position) const;
  // This rank has started an operation.
  void tell(Position position, Origin origin);
  // The choice, if there is one yet. Call it until there is.
  std::optional<Origin> poll(Position position, const Offer& offer);
  bool has_offered(Position position) const { return offered_ == position; }

 private:
  int offer_cell(int rank) const;
  int choice_cell(Position position) const;
  std::optional<Origin> choose(Position position, const Offer& own);

  const std::unique_ptr<trace::StatusStore> statuses_;
  const int rank_;
  const int size_;
  Position asked_ = 0;  // the latest at which a rank is known to have been held up
  Position offered_ = 0;
  Position chosen_ = 0;
  Origin choice_ = 0;
  int absent_ = 0;  // a rank whose offer was missing at the last look
};

}  // namespace brigade::backend
