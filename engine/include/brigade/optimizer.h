// Updates weights from a reducer's results. The ranks of a host split the work and the state.
//
//   brigade::Optimizer optimizer(reducer, weights, {.learning_rate = 3e-4}, {.max_grad_norm = 1});
//   for (each step) {
//     ... reducer.finish();
//     optimizer.step();
//   }
//
// Call an optimizer from the thread that uses its reducer.
#pragma once

#include <brigade/reducer.h>

#include <cstddef>
#include <memory>
#include <optional>
#include <vector>

namespace brigade {

// Each field means what it does in torch.optim.
struct Hyperparameters {
  enum class Algorithm : std::uint8_t { adamw, adam, sgd };

  Algorithm algorithm = Algorithm::adamw;
  double learning_rate = 1e-3;
  double weight_decay = 0;
  bool maximize = false;
  // For Adam and AdamW.
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  bool amsgrad = false;
  // For SGD.
  double momentum = 0;
  double dampening = 0;
  bool nesterov = false;

  bool operator==(const Hyperparameters&) const = default;
};

struct OptimizerOptions {
  // If the gradients' total norm is larger, the update uses them scaled down to this norm. The
  // gradients themselves are not rewritten.
  std::optional<double> max_grad_norm{};
  // 16-bit weights are updated in an fp32 copy, and their state is in fp32.
  bool master_weights = false;
};

// All of one tensor's state, in host memory. An array that the algorithm does not use is empty. The
// elements have the tensor's type, or are fp32 if there are master weights.
struct OptimizerState {
  std::uint64_t steps = 0;           // that Adam has taken
  std::vector<std::byte> first{};    // Adam's first moment, or SGD's momentum
  std::vector<std::byte> second{};   // Adam's second moment
  std::vector<std::byte> largest{};  // AMSGrad's maximum of the second moment
  std::vector<std::byte> master{};
};

class BRIGADE_API Optimizer {
 public:
  // `weights` has an address for each of the reducer's tensors, or null for one that this optimizer
  // leaves alone. The weights must not overlap. They and the reducer must outlast every step().
  Optimizer(const Reducer& reducer, std::vector<void*> weights,
            const Hyperparameters& hyperparameters = {}, const OptimizerOptions& options = {});
  Optimizer(Optimizer&& other) noexcept;
  Optimizer& operator=(Optimizer&& other) noexcept;
  ~Optimizer();

  // One tensor's hyperparameters. All but the algorithm may change between steps, on all ranks
  // alike.
  Hyperparameters& hyperparameters(std::size_t index);

  // Collective, after the reducer's finish(). It updates each tensor that has a result, and returns
  // the norm of all those results if there is a max_grad_norm. On a GPU the work is queued on
  // `stream`.
  //
  // If the ranks' hyperparameters, weights, results or loaded states differ, all throw a
  // MismatchError and nothing changes. Only a sample of the results is compared. An edit to one
  // rank's weights that the comparison misses stays on that rank. If a peer is lost during an
  // update on the host, step() completes the update before it throws.
  std::optional<double> step(Stream stream = nullptr);

  // Any one rank may ask, also after its peers have exited. On GPUs, the peers must have destroyed
  // their optimizers before they exited.
  OptimizerState state(std::size_t index) const;
  // Every rank must load the same state before the next step. The job that saved the state may have
  // had any number of ranks.
  void load_state(std::size_t index, OptimizerState state);

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace brigade
