// The C++ half of brigade.optim. It finds which wrapper has averaged each parameter's gradient, and
// gives the engine (optimizer/step.h) plain runs of memory.
//
// One thread at a time may call it, without the GIL. What it cannot update is a UsageError, before
// anything has changed.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "optimizer/step.h"
#include "torch/ddp/reducer.h"

namespace brigade::optim {

struct Wrapper {
  std::shared_ptr<ddp::AutogradReducer> reducer;
  bool joining = false;
};

// A parameter that has a gradient. If it has `stepped`, the fields after `place` are new.
struct Item {
  at::Tensor parameter;
  std::size_t group = 0;
  std::size_t place = 0;  // in its group
  std::shared_ptr<optimizer::State> state{};
  std::optional<MomentStatistics> figures{};  // this rank's part of them
  std::vector<int> ranks{};                   // that share its update; empty for this one alone
  bool stepped = false;                       // which may be so even if the step has thrown
};

// Returns what Muon adds to a matrix, laid out as its momentum, and changes nothing. It gets the
// group, the gradient and its factor, and the momentum.
using Custom = std::function<at::Tensor(std::size_t, at::Tensor, double, at::Tensor)>;

struct Request {
  std::vector<optimizer::Settings> groups;
  bool master_weights = false;
  Custom custom{};  // empty for other algorithms
  optimizer::StepOptions options{};
  std::vector<std::shared_ptr<optimizer::State>> idle{};  // of the parameters with no gradient
};

class Stepper {
 public:
  Stepper();

  // Collective over each of the wrappers that has one of the optimizer's `parameters`, which
  // include those with no gradient. Returns the norm, if there is a max_grad_norm.
  std::optional<double> step(const std::vector<Wrapper>& wrappers,
                             const std::vector<at::Tensor>& parameters, std::span<Item> items,
                             Request request);

 private:
  optimizer::Updater own_;
  std::uint64_t latest_round_ = 0;  // of any wrapper, at the last step
};

}  // namespace brigade::optim
