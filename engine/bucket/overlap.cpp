#include "bucket/overlap.h"

namespace brigade {

Overlap::Decision Overlap::decide(bool vouched) const {
  using enum Decision::Launch;
  return {vouched ? freely : backward_ == Backward::quiet ? while_quiet : at_the_close, count_()};
}

bool Overlap::saw_collectives(const Decision& decision) const {
  return decision.launch != Decision::Launch::freely && count_() != decision.at_start;
}

void Overlap::learn(bool collectives) {
  if (backward_ == Backward::communicates) return;
  backward_ = collectives ? Backward::communicates : Backward::quiet;
  if (collectives)
    tell("backward makes GPU collectives of its own",
         "If every rank runs the same graph at every step, static_graph=True lets them overlap.");
}

bool Overlap::in_step(const CollectiveCounts& at_start, std::span<const std::string> groups,
                      Channel& channel) const {
  CollectiveCounts made = count_();
  for (const auto& [group, count] : at_start) made[group] -= count;
  std::vector<std::string> mine;
  for (const std::string& group : groups) mine.insert(mine.end(), {group, cat(made[group])});

  std::map<std::string, std::string> agreed;
  for (const std::string& text : channel.all_gather(join_fields(mine))) {
    const auto theirs = split_fields(text);
    for (std::size_t at = 0; at + 1 < theirs.size(); at += 2) {
      const std::string& count = theirs[at + 1];
      if (agreed.try_emplace(theirs[at], count).first->second != count) return false;
    }
  }
  return true;
}

void Overlap::tell(std::string_view reason, std::string_view cure) {
  if (!told_.insert(reason).second) return;
  log_.info(reason, ", so GPU buckets are held back, as they could otherwise deadlock. ", cure);
}

}  // namespace brigade
