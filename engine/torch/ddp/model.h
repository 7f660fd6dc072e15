// A module's parameters as they are now, matched to the plan that the ranks agreed on. When the
// script changes the module, a new Model takes this one's place. It is used under its reducer's
// lock.
#pragma once

#include <functional>
#include <memory>
#include <unordered_map>
#include <vector>

#include "bucket/reducer.h"
#include "torch/ddp/parameter.h"

namespace brigade::ddp {

class Model {
 public:
  // Makes no call to a peer. Bad options are a UsageError. If the model may have `changed` since
  // they were given, they are fitted to it first.
  Model(const std::vector<ParameterInfo>& parameters, Options options, bool changed);

  std::span<Parameter> parameters() { return parameters_; }
  std::vector<NamedTensor> named() const;
  const Options& options() const { return options_; }
  // Null for a tensor that is not among them.
  Parameter* find(Identity tensor);

  // Whether these are still the parameters, each of the same type and shape.
  bool is(const std::vector<NamedTensor>& tensors) const;
  // Whether one of these trains, and was added or resized. One of a known name and shape does not
  // count, as it may be only borrowed for a forward.
  bool is_outgrown_by(const std::vector<NamedTensor>& tensors);

  // For a model that takes the place of `earlier`: marks the parameters that are new.
  void follow(Model& earlier);
  // Collective. What is new on any rank takes the values of `source`.
  void sync_new(Channel& channel, int source);

  // Finds the parameters in a plan that may have been made for another state of the model.
  void match(const BucketReducer& reducer);
  bool matched() const { return matched_; }
  // Collective. A BucketReducer with a slot for each parameter that has or wants one, or that a
  // peer `needs` one for. Throws a MismatchError if the ranks' models differ.
  std::unique_ptr<BucketReducer> plan(const std::shared_ptr<Channel>& channel,
                                      const std::function<bool(const Parameter&)>& needs = {});

 private:
  const Parameter* counterpart(const std::string& name, const at::Tensor& tensor);

  Options options_;
  std::vector<Parameter> parameters_;
  std::unordered_map<Identity, Parameter*> by_identity_;
  std::unordered_map<std::string_view, Parameter*> by_name_;
  bool matched_ = false;
};

}  // namespace brigade::ddp
