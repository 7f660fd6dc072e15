// A module's parameters as they are now, matched to the plan that the ranks agreed on.
#pragma once

#include <limits>
#include <memory>
#include <unordered_map>
#include <vector>

#include "bucket/reducer.h"
#include "torch/ddp/parameter.h"

namespace brigade::ddp {

// A parameter, with what its module says of it.
struct ParameterInfo : NamedTensor {
  bool normalization = false;
  bool sparse = false;  // its gradient is expected to be
};

struct Tracked : Parameter {
  static constexpr std::size_t unknown = std::numeric_limits<std::size_t>::max();

  explicit Tracked(const ParameterInfo& info) : Parameter(info), expects_sparse(info.sparse) {}

  bool wants_slot() const {
    return has_dense_grad() || (tensor().requires_grad() && !expects_sparse);
  }

  // A frozen one that is merely replaced is state that a forward keeps, and on stock DDP stays its
  // rank's.
  bool is_new() const {
    return novelty == Novelty::added || (novelty == Novelty::replaced && tensor().requires_grad());
  }

  bool expects_sparse;
  TensorEntry entry;
  std::size_t index = unknown;  // in the engine; unknown if it is new or has changed since the plan
  bool has_slot = false;
  bool promised = false;  // some rank needs a slot for it, so the next plan has one
  // Whether it came after wrapping, and still has this rank's own values.
  enum class Novelty : std::uint8_t { none, replaced, added } novelty = Novelty::none;
  // How often its hook has fired in this round, and in the last one in which it did. A layer that
  // runs twice under reentrant checkpointing is handed over the second time, and so is not late.
  int arrivals = 0;
  int expected_arrivals = 1;
};

class Model {
 public:
  // Makes no call to a peer. Bad options are a UsageError. If the model may have `changed` since
  // they were given, they are fitted to it first.
  Model(const std::vector<ParameterInfo>& parameters, Options options, bool changed);

  std::span<Tracked> parameters() { return parameters_; }
  const Options& options() const { return options_; }
  // Whether these are still the parameters, each of the same type and shape.
  bool is(const std::vector<NamedTensor>& tensors) const;
  // Null for a tensor that is not among them.
  Tracked* find(Identity tensor);

  // For a model that takes the place of `earlier`: marks the parameters that are new.
  void follow(Model& earlier);
  bool has_new() const;
  // Collective. What is new on any rank takes the values of `source`.
  void sync_new(Channel& channel, int source);

  // Finds the parameters in a plan that may have been made for another state of the model.
  void match(const BucketReducer& engine);
  bool matched() const { return matched_; }
  // Collective: an engine with a slot for each parameter that has or wants one.
  std::unique_ptr<BucketReducer> plan(const std::shared_ptr<Channel>& channel);

 private:
  Options options_;
  std::vector<Tracked> parameters_;
  std::unordered_map<Identity, Tracked*> by_identity_;
  bool matched_ = false;
};

}  // namespace brigade::ddp
