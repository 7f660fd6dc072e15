#include "bucket/statistics.h"

#include "bucket/reducer.h"

namespace brigade {

RoundStatistics BucketReducer::statistics() {
  if (!names_) {
    std::vector<std::string> names;
    names.reserve(tensors_.size());
    for (const TensorEntry& tensor : tensors_) names.push_back(tensor.name);
    names_ = std::make_shared<const std::vector<std::string>>(std::move(names));
  }
  RoundStatistics round{names_, std::vector<RoundStatistics::Entry>(tensors_.size()), {}};
  for (const Bucket& bucket : results().buckets()) {
    if (!bucket.reduced().table) continue;
    round.events.push_back(bucket.post());
    for (std::size_t slot = 0; slot < bucket.plan().slots.size(); ++slot) {
      const std::size_t tensor = bucket.plan().slots[slot].tensor;
      if (!agreed(tensor, Note::used) || agreed(tensor, Note::sparse)) continue;
      round.entries[tensor].local = {bucket.local().table, bucket.local().table.get() + slot};
      round.entries[tensor].reduced = {bucket.reduced().table, bucket.reduced().table.get() + slot};
    }
  }
  for (const auto& [tensor, part] : late_statistics_) round.entries[tensor].late.push_back(part);
  for (std::size_t place = 0; place < arrivals_.size(); ++place) {
    round.entries[arrivals_[place]].arrival = place;
  }
  round.sequel = !typical_;
  return round;
}

}  // namespace brigade
