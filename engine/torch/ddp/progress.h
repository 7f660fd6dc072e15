// How far a rank has come in the operations that it makes with others. Comparing rank 0's progress
// with its own tells a rank whether rank 0 is waiting for it. Any thread may call these.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "bucket/overlap.h"
#include "core/membership.h"

namespace brigade::ddp {

// It sees brigade's own operations in the trace, and the collectives of torch.distributed on any
// backend as they pass torch's dispatcher (gpu_calls.h).
class Progress {
 public:
  // All members make theirs at the same point of the script.
  explicit Progress(Membership members);

  // This rank's progress, for rank `member` to pass to is_behind(): the collectives that this rank
  // has called, and the operations that it waits in.
  std::string report(int member) const;
  // Whether the reporting rank has entered an operation that this one takes part in, and has not
  // called. `groups` names this rank's process groups.
  bool is_behind(const std::string& report, const std::vector<std::string>& groups) const;

 private:
  CollectiveCounts collectives() const;

  const Membership members_;
  const CollectiveCounts at_start_;
};

}  // namespace brigade::ddp
