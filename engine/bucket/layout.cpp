#include "bucket/layout.h"

#include <algorithm>
#include <utility>

namespace brigade {

Layout::Layout(Channel& channel, const Plan& plan, std::size_t tensors) : slots_(tensors) {
  // Devices take turns in the order of the plan, which unlike their indices is the same everywhere.
  std::vector<std::unique_ptr<BucketMemory>> memories(plan.size());
  for (std::size_t first = 0; first < plan.size(); ++first) {
    if (memories[first]) continue;
    std::vector<std::size_t> ids;
    std::vector<BucketShape> shapes;
    for (std::size_t id = first; id < plan.size(); ++id) {
      if (plan[id].device != plan[first].device) continue;
      ids.push_back(id);
      shapes.push_back(plan[id].shape());
    }
    auto allocated = channel.transport(plan[first].device).allocate(shapes);
    for (std::size_t i = 0; i < ids.size(); ++i) memories[ids[i]] = std::move(allocated[i]);
  }

  buckets_.reserve(plan.size());
  for (std::size_t id = 0; id < plan.size(); ++id) {
    Bucket& bucket = buckets_.emplace_back(id, plan[id], channel.transport(plan[id].device),
                                           std::move(memories[id]), channel.members().log);
    for (std::size_t slot = 0; slot < plan[id].slots.size(); ++slot) {
      slots_[plan[id].slots[slot].tensor] = {&bucket, slot};
    }
  }
}

Layout::~Layout() {
  for (Bucket& bucket : buckets_) bucket.vacate();
}

void Layout::reserve() {
  for (const Bucket& bucket : buckets_) bucket.address(0);
}

std::vector<std::vector<std::size_t>> Layout::contents() const {
  std::vector<std::vector<std::size_t>> tensors(buckets_.size());
  for (const Bucket& bucket : buckets_) {
    for (const Slot& slot : bucket.plan().slots) tensors[bucket.id()].push_back(slot.tensor);
  }
  return tensors;
}

Plan Layout::plan() const {
  Plan plan;
  for (const Bucket& bucket : buckets_) plan.push_back(bucket.plan());
  return plan;
}

}  // namespace brigade
