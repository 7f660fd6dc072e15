#include "bucket/overlap.h"

namespace brigade {

Overlap::Decision Overlap::decide() {
  const auto activity = probe_ ? probe_() : std::nullopt;
  if (!activity || activity->vouched) return {false, activity};
  if (backward_ != Backward::quiet) return {true, activity};
  const bool beside_others = activity->reducers || activity->collectives != collectives_at_close_;
  if (activity->ordered || !beside_others) return {false, activity};
  tell("other GPU collectives may be running, and NCCL_LAUNCH_ORDER_IMPLICIT was not 1 in time",
       "Leave it unset, and import brigade before the first collective.");
  return {true, activity};
}

bool Overlap::saw_collectives(const Decision& decision) {
  if (!decision.at_start || decision.at_start->vouched || backward_ == Backward::communicates) {
    return false;
  }
  const auto now = probe_();
  if (!now) return false;
  collectives_at_close_ = now->collectives;
  return !now->collectives || now->collectives != decision.at_start->collectives;
}

void Overlap::learn(bool collectives) {
  if (backward_ == Backward::communicates) return;
  backward_ = collectives ? Backward::communicates : Backward::quiet;
  if (collectives)
    tell("backward makes GPU collectives of its own",
         "If every rank runs the same graph at every step, static_graph=True lets them overlap.");
}

bool Overlap::in_step(const Decision& decision, Channel& channel) const {
  if (!decision.at_start) return true;
  const auto now = probe_().value_or(*decision.at_start).collectives;
  const auto before = decision.at_start->collectives;
  return channel.all_equal(now && before ? std::to_string(*now - *before) : "");
}

void Overlap::tell(std::string_view reason, std::string_view cure) {
  if (!told_.insert(reason).second) return;
  log_.info(reason, ", so GPU buckets are held back, as they could otherwise deadlock. ", cure);
}

}  // namespace brigade
