// An optimizer's update on the host, in the best instruction set that the machine runs.
#pragma once

#include "kernels/cpu/moments.h"
#include "kernels/update.h"

namespace brigade::cpu {

// For Adam, the same pass merges the statistics of the new moments into `figures`, unless that is
// null. Values smaller in size than `eps` count as zeros there.
void update(const Update& job, MomentStatistics* figures = nullptr, double eps = 0);

}  // namespace brigade::cpu
