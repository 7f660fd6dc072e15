#pragma once

#include <vector>

#include "bucket/bucket.h"
#include "transport/channel.h"

namespace brigade {

struct SlotRef {
  Bucket* bucket = nullptr;  // null for a tensor outside the plan
  std::size_t slot = 0;

  std::byte* address() const { return bucket->address(slot); }
};

// A plan's buckets, with their memory.
class Layout {
 public:
  // Collective.
  Layout(Channel& channel, const Plan& plan, std::size_t tensors);
  ~Layout();

  std::span<Bucket> buckets() { return buckets_; }
  SlotRef place(std::size_t tensor) const { return places_[tensor]; }
  Plan plan() const;

 private:
  std::vector<Bucket> buckets_;
  std::vector<SlotRef> places_;
};

}  // namespace brigade
