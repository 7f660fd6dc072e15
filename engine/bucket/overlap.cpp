#include "bucket/overlap.h"

namespace brigade {
namespace {

constexpr const char* consequence =
    ", so GPU buckets leave when backward ends, as they could otherwise deadlock. If every rank "
    "runs the same graph at every step, static_graph=True lets them overlap with it.";

}  // namespace

void Overlap::open(BucketReducer& reducer) {
  at_open_ = probe_ ? probe_() : std::nullopt;
  holds_ = at_open_ && (backward_ != Backward::quiet || at_open_->reducers);
  reducer.hold_launches(holds_);
  if (holds_ && backward_ == Backward::quiet && !std::exchange(told_of_reducers_, true)) {
    log_.info("another wrapped model awaits its backward", consequence);
  }
}

// A collective may involve only some of the ranks, and all must hold or none, so they agree on it.
void Overlap::flush(BucketReducer& reducer) {
  if (!at_open_ || backward_ == Backward::communicates) return;
  const auto now = probe_();
  if (now && (!now->collectives || now->collectives != at_open_->collectives)) {
    reducer.note(RoundFlag::other_collectives);
  }
}

void Overlap::learn(const BucketReducer& reducer) {
  if (backward_ == Backward::communicates) return;
  backward_ = Backward::quiet;
  if (!reducer.agreed_flags().has(RoundFlag::other_collectives)) return;
  backward_ = Backward::communicates;
  log_.info("backward makes collectives of its own", consequence);
}

}  // namespace brigade
