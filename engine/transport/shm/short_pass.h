// The fused pass for a small bucket, whose time is all latency.
//
// Every rank stages its whole gradient, and sums all the stages into its own bucket. That reads
// more than slices would, but the ranks meet once where they would meet twice, and only in memory
// that is always in a cache. The sum is the same one, in rank order.
#pragma once

#include <memory>

#include "transport/shm/pipeline.h"
#include "transport/transport.h"

namespace brigade::shm {

// Whether this is the faster way. All ranks get the same answer.
bool suits_short_pass(const Pipeline& pipeline, const Reduction& reduction);

// `bucket` is this rank's.
std::shared_ptr<Task> short_pass(Reduction reduction, std::byte* bucket);

}  // namespace brigade::shm
