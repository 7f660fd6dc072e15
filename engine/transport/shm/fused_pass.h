// Pack, sum, mean and statistics of a bucket, in one pass through shared memory.
//
// Every rank's bucket is mapped by all. In each cache-sized chunk, a rank owns one slice:
//
//                  rank 0's slice        rank 1's slice
//   gradients 0    read in place ─┐      copied ─→ bucket 0 ─┐
//                                 sum                        sum
//   gradients 1    copied ─→ bucket 1 ─┘ read in place ──────┘
//                  to buckets 0 and 1    to buckets 0 and 1
//
// So a rank reads each of its gradients once and has each result written once, as a copy would, and
// what passes between ranks is still in a cache. Sums run in rank order, whoever owns the slice.
//
// It is a task of the pipeline, which says what threads run it and how it fails.
#pragma once

#include <memory>

#include "transport/payload.h"
#include "transport/shm/pipeline.h"

namespace brigade::shm {

// One rank's copy of a bucket.
struct BucketView {
  std::byte* data = nullptr;
  Statistics* partials = nullptr;  // one for each slot: the figures of the slices that it owns
};

// `views` has one entry for each rank, and must stay as it is until the task ends.
std::shared_ptr<Task> fused_pass(const Pipeline& pipeline, const Header& header,
                                 Reduction reduction, std::span<const BucketView> views);

}  // namespace brigade::shm
