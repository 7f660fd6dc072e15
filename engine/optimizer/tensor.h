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

// A tensor that has a gradient. Both are runs of memory, with their elements in the same order.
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

  // An update that takes the place of the kernel's, and needs the whole tensor on one rank. It has
  // the array `first`, and takes about `cost` in any unit.
  std::function<void(const Update&)> custom{};
  double cost = 0;
  // It has memory in common with another. So every rank updates all of it, by itself and in the
  // caller's order, between `before` and `after`. Either may be empty.
  bool overlaps = false;
  std::function<void()> before{};
  std::function<void()> after{};

  // With StepOptions::figures_eps: this rank's part of the statistics of Adam's new moments. The
  // parts of the updater's ranks add up to the whole.
  MomentStatistics figures{};

  bool is_adam() const;
  // What its state must hold.
  Form form() const;

  // The rest are for a tensor whose state is a Share.
  Share& share() const { return static_cast<Share&>(*state); }
  // For this rank's slice, with a gradient that counts `factor` times.
  Update update(double factor) const;
  void count_step() const;
};

// The ranks check that their first three are equal.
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
