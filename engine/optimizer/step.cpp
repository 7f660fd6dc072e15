#include "optimizer/step.h"

#include <cmath>

#include "core/interrupt.h"
#include "optimizer/agreement.h"

namespace brigade::optimizer {
namespace {

// The update waits for memory, whose bandwidth so many cores of a rank use up.
constexpr int most_threads = 16;

void update(std::span<Part> parts, std::span<const Agreement> agreed, double factor,
            const StepOptions& options) {
  const Uninterrupted uninterrupted;
  Fault first;
  try {
    for (std::size_t i = 0; i < parts.size(); ++i) {
      if (parts[i].tensors.empty()) continue;
      Updater& updater = *parts[i].updater;
      updater.move(agreed[i].moving, options);
      updater.prepare(parts[i].tensors, factor, agreed[i].threads, options);
    }
    for (Part& part : parts) {
      if (auto error = part.updater->update(part.tensors, factor, options)) first.set(error);
    }
  } catch (const std::exception&) {
    first.set(std::current_exception());
  }
  if (!first.is_set()) return;
  for (Part& part : parts) part.updater->abort(first.error());
  first.check();
}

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
  for (Part& part : parts) {
    agreed.push_back(agree(part, squares, options));
    squares += agreed.back().squares / part.updater->ranks();
  }
  double factor = 1 / options.loss_scale;
  std::optional<double> norm;
  if (options.max_grad_norm) {
    norm = std::sqrt(agreed.back().squares + agreed.back().earlier_squares) * factor;
    // As torch's clip_grad_norm_, so a NaN spreads to every weight.
    const double clip = *options.max_grad_norm / (*norm + 1e-6);
    if (!(clip >= 1) && std::isfinite(*options.max_grad_norm)) factor *= clip;
  }
  if (!options.skip) update(parts, agreed, factor, options);
  return norm;
}

}  // namespace brigade::optimizer
