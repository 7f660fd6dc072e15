// What a step is given. These are plain values, which last for that step.
#pragma once

#include <brigade/optimizer.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "kernels/cpu/update.h"
#include "optimizer/state.h"

namespace brigade::optimizer {

struct Settings {
  Hyperparameters values;
  std::string text;  // all hyperparameters, in the caller's words. The ranks compare this.
};

// A tensor that has a gradient. The weights and the gradient are contiguous, in the same order.
struct Tensor {
  std::string name;
  DeviceId device{};
  std::size_t count = 0;
  DType type{};
  DType gradient_type{};  // fp64 if and only if `type` is
  void* weights = nullptr;
  const void* gradient = nullptr;
  const Settings* settings = nullptr;
  bool master_weights = false;
  std::shared_ptr<State> state{};  // null before its first step, which puts a Share here
  std::uint64_t layout = 0;        // stands for its shape and strides, for the ranks to compare

  // The caller suspects an edit, so the ranks compare every element, and not only a sample.
  bool doubts_weights = false;
  bool doubts_gradient = false;

  // For Muon: works out the update's direction, in the state's type, and changes nothing. It needs
  // the whole tensor on one rank, and takes about `cost` in any unit.
  std::function<std::shared_ptr<void>(const Update&)> custom{};
  double cost = 0;
  std::shared_ptr<void> direction{};  // what that returned, or a copy that the neighbours see
  // It has memory in common with another. So every rank updates all of it, by itself and in the
  // caller's order, between `before` and `after`. Either may be empty.
  bool overlaps = false;
  std::function<void()> before{};
  std::function<void()> after{};

  // With StepOptions::figures_eps: this rank's part of the statistics of Adam's new moments. The
  // parts of the updater's ranks add up to the whole.
  MomentStatistics figures{};
  bool stepped = false;  // its step is complete, even if an error has followed

  bool is_adam() const;
  // A rank that gets the direction applies it to its own weights, and so keeps its own edits. For
  // 16-bit weights that would take twice the bytes, so they are sent anew, and compared in full.
  bool sends_direction() const { return size_of(type) > 2; }
  // What its state must hold.
  Form form() const;

  // The rest are for a tensor whose state is a Share.
  Share& share() const { return static_cast<Share&>(*state); }
  // For the whole tensor, with the gradient multiplied by `factor`. The state's arrays are not set.
  Update update(double factor) const;
  void count_step();
};

// The ranks check that max_grad_norm, loss_scale and skip are equal.
struct StepOptions {
  std::optional<double> max_grad_norm{};
  double loss_scale = 1;  // the gradients are so many times too large
  bool skip = false;      // they have overflowed, so nothing is to change
  std::optional<double> figures_eps{};
  int threads = 1;  // of the host
  std::function<Stream(DeviceId)> stream{};
  // A state that a lone rank makes may be cut among several by its next step, since
  // torch.distributed.checkpoint fills an empty optimizer by a step with no backward. So a GPU
  // takes those tensors one at a time, and their new states wait on the host.
  bool may_be_cut_later = false;
};

}  // namespace brigade::optimizer
