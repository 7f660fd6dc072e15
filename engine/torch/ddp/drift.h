// Finds replicas whose weights have drifted apart, for `check_replicas_every`. Those that start
// equal and get the same gradients must stay equal, bit for bit. A round's close calls it, under
// the reducer's lock.
#pragma once

#include <vector>

#include "torch/ddp/tensors.h"
#include "transport/channel.h"

namespace brigade::ddp {

// Collective. Throws a MismatchError on every rank, naming a parameter and the odd ranks, unless
// the parameters have the same checksums everywhere.
void check_replicas(Channel& channel, std::vector<NamedTensor> parameters, std::uint64_t step);

}  // namespace brigade::ddp
