#pragma once

#include <vector>

#include "bucket/bucket.h"
#include "transport/channel.h"

namespace brigade {

struct SlotRef {
  Bucket* bucket = nullptr;  // null for a tensor outside the plan
  std::size_t slot = 0;

  std::byte* address() const { return bucket->address(slot); }
  Lease lease() const { return bucket->lease(slot); }
};

// A plan's buckets, with their memory. It is for its reducer's thread. When it is destroyed, only
// the memory that is leased stays.
class Layout {
 public:
  // Collective. It throws if there is no memory, or if a peer fails meanwhile.
  Layout(Channel& channel, const Plan& plan, std::size_t tensors);
  ~Layout();

  // Takes the memory of the buckets that have put that off.
  void reserve();

  std::span<Bucket> buckets() { return buckets_; }
  SlotRef slot(std::size_t tensor) const { return slots_[tensor]; }
  Plan plan() const;
  // The tensors of each bucket.
  std::vector<std::vector<std::size_t>> contents() const;

 private:
  std::vector<Bucket> buckets_;
  std::vector<SlotRef> slots_;
};

}  // namespace brigade
