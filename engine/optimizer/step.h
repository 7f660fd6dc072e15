// One step of an optimizer, behind both the public C++ class and brigade.optim.
//
//   agree (agreement.h)    compare what the ranks have, and add up the norm
//   place (updater.h)      cut each new tensor's state into a slice for each rank of the host
//   update (worker.h)      each rank updates its slices, and takes the other results from its peers
//
// It is for the thread that uses the parts' channels. On the host a step is whole: after an error
// either nothing has changed, or every tensor has `stepped`.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "optimizer/updater.h"

namespace brigade::optimizer {

// The tensors that one channel has averaged, or those that are this rank's own.
struct Part {
  Updater* updater = nullptr;
  std::vector<Tensor> tensors{};  // in the same order on all ranks
  bool in_doubt = false;          // this rank's gradients may not be the averaged ones
  // The optimizer's states that take no part. They may share an arena with those that do.
  std::span<const std::shared_ptr<State>> idle{};
};

// Collective. The parts are in the same order on all ranks, and the last has the most ranks. If
// there is a max_grad_norm, it returns one norm for all of those ranks, in which an averaged
// gradient counts once, and every rank's own gradients count.
std::optional<double> step(std::span<Part> parts, const StepOptions& options);

}  // namespace brigade::optimizer
