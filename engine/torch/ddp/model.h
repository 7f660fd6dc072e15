// A module's parameters and buffers as they are now, matched to the plan that the ranks agreed on.
#pragma once

#include <limits>
#include <memory>
#include <vector>

#include "bucket/reducer.h"
#include "torch/ddp/autograd.h"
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

  bool expects_sparse;
  AccumulatorHooks hooks;
  TensorEntry entry;
  std::size_t index = unknown;  // in the engine; unknown if it is new or has changed since the plan
  bool has_slot = false;
  bool promised = false;  // some rank needs a slot for it, so the next plan has one
  // How often its hook has fired in this round, and in the last one in which it did. A layer that
  // runs twice under reentrant checkpointing is handed over the second time, and so is not late.
  int arrivals = 0;
  int expected_arrivals = 1;
};

class Model {
 public:
  // Makes no call to a peer. Bad options are a UsageError.
  Model(const std::vector<ParameterInfo>& parameters, Options options);

  std::span<Tracked> parameters() { return parameters_; }
  const Options& options() const { return options_; }
  // Whether these are still the parameters, each of the same type and shape.
  bool is(const std::vector<at::Tensor>& tensors) const;

  // Finds the parameters in a plan that may have been made for another state of the model.
  void match(const BucketReducer& engine);
  bool matched() const { return matched_; }
  // Collective: an engine with a slot for each parameter that has or wants one.
  std::unique_ptr<BucketReducer> plan(const std::shared_ptr<Channel>& channel);

 private:
  Options options_;
  std::vector<Tracked> parameters_;
  bool matched_ = false;
};

// A module's buffers, in the order of their names.
class Buffers {
 public:
  void set(std::vector<NamedTensor> buffers) { buffers_ = std::move(buffers); }
  // Whether their names, types or shapes are not the ones that were last verified.
  bool changed() const;
  // Collective.
  void verify(Channel& channel);
  void broadcast(Channel& channel, int root) const { broadcast_tensors(channel, buffers_, root); }

 private:
  struct Shape {
    std::string name;
    at::ScalarType type;
    std::vector<std::int64_t> sizes;
  };

  std::vector<NamedTensor> buffers_;
  std::vector<Shape> verified_;
};

}  // namespace brigade::ddp
