// The meeting that opens a step. A rank updates only its slice and takes the rest from its peers,
// so ranks that differ in anything would end up with a mixture that none of them asked for. They
// compare a digest of it all, and the same message carries each one's part of the gradients' norm.
//
// It is for the updater's thread.
#pragma once

#include "optimizer/step.h"

namespace brigade::optimizer {

struct Agreement {
  double squares = 0;            // the sum of the gradients' squares, if there is a max_grad_norm
  double earlier_squares = 0;    // the same for the step's earlier Parts, over all ranks
  int threads = 1;               // the most that any rank has
  std::vector<Share*> moving{};  // the states that must leave their arenas before the update
};

// Collective. Unless the ranks agree, all throw a MismatchError that names the first difference,
// and the channel stays sound.
Agreement agree(Part& part, double earlier_squares, const StepOptions& options);

}  // namespace brigade::optimizer
