#include "bucket/overlap.h"

namespace brigade {
namespace {

constexpr const char* consequence =
    ", so GPU buckets leave when backward ends, as they could otherwise deadlock. If every rank "
    "runs the same graph at every step, static_graph=True lets them overlap with it.";

}  // namespace

Overlap::Decision Overlap::decide() {
  const auto activity = probe_ ? probe_() : std::nullopt;
  const bool hold = activity && (backward_ != Backward::quiet || activity->reducers);
  if (hold && backward_ == Backward::quiet && !std::exchange(told_of_reducers_, true)) {
    log_.info("another wrapped model awaits its backward", consequence);
  }
  return {hold, activity};
}

bool Overlap::saw_collectives(const Decision& decision) const {
  if (!decision.at_open || backward_ == Backward::communicates) return false;
  const auto now = probe_();
  return now && (!now->collectives || now->collectives != decision.at_open->collectives);
}

void Overlap::learn(bool collectives) {
  if (backward_ == Backward::communicates) return;
  backward_ = collectives ? Backward::communicates : Backward::quiet;
  if (collectives) log_.info("backward makes collectives of its own", consequence);
}

}  // namespace brigade
