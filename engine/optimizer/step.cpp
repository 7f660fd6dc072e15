#include "optimizer/step.h"

#include <cmath>

#include "optimizer/agreement.h"

namespace brigade::optimizer {
namespace {

// The update waits for memory, whose bandwidth so many cores of a rank use up.
constexpr int most_threads = 16;

}  // namespace

std::optional<double> step(std::span<Part> parts, const StepOptions& given) {
  StepOptions options = given;
  options.threads = std::min(options.threads, most_threads);
  // A state that has to move is read now. After the agreement a peer may write to its arena.
  for (Part& part : parts) {
    for (Tensor& tensor : part.tensors) {
      if (dynamic_cast<Share*>(tensor.state.get()) == nullptr) continue;
      if (!part.updater->has_placed(tensor)) tensor.state = WholeState::copy_of(*tensor.state);
    }
  }

  std::vector<Agreement> agreed;
  double squares = 0;  // this rank's share of the earlier parts' sum
  for (const Part& part : parts) {
    agreed.push_back(agree(part, squares, options));
    squares += agreed.back().squares / part.updater->ranks();
  }
  double factor = 1 / options.loss_scale;
  std::optional<double> norm;
  if (options.max_grad_norm) {
    norm = std::sqrt(agreed.back().squares + agreed.back().others) * factor;
    // As torch's clip_grad_norm_, so a NaN spreads to every weight.
    const double clip = *options.max_grad_norm / (*norm + 1e-6);
    if (!(clip >= 1) && std::isfinite(*options.max_grad_norm)) factor *= clip;
  }
  for (std::size_t i = 0; i < parts.size() && !options.skip; ++i) {
    parts[i].updater->update(parts[i].tensors, factor, agreed[i].threads, options);
  }
  return norm;
}

}  // namespace brigade::optimizer
