// A module's parameters as they are now, matched to the plan that the ranks agreed on. When the
// script changes the module, a new Model takes this one's place. It is used under its reducer's
// lock.
#pragma once

#include <functional>
#include <memory>
#include <set>
#include <unordered_map>
#include <vector>

#include "bucket/flags.h"
#include "bucket/reducer.h"
#include "torch/ddp/parameter.h"

namespace brigade::ddp {

// What happens to a parameter that becomes trainable after wrapping.
enum class LateRule : std::uint8_t {
  synchronized,  // it takes rank 0's values, and is averaged
  compared,      // for a script that was written for stock DDP: see Model::judge_late()
};

class Model {
 public:
  // Makes no call to a peer. Bad options are a UsageError. If the model may have `changed` since
  // they were given, they are fitted to it first.
  Model(const std::vector<ParameterInfo>& parameters, Options options, bool changed, LateRule rule);

  std::span<Parameter> parameters() { return parameters_; }
  // Those that the plan knows, in the order of their names. The list is the same on all ranks.
  std::span<Parameter* const> by_name() const { return listed_; }
  std::vector<NamedTensor> named() const;
  LateRule late_rule() const { return late_rule_; }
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

  // Collective. Stock DDP leaves a parameter that became trainable after wrapping to its rank. That
  // may be a mistake, or a private expert. So those that await a verdict are averaged from now on
  // if all ranks have the same ones with the same values. Otherwise they all stay each rank's own.
  // The plan no longer fits afterwards.
  void judge_late(Channel& channel);

  // Finds the parameters in a plan that may have been made for another state of the model.
  void match(const BucketReducer& reducer);
  // As a round closes: tells the peers how this rank's model has changed.
  void set_flags(Flags& flags) const;
  // From all ranks' flags: whether the close must call judge_late(), and whether it must call
  // plan().
  static bool needs_verdict(const Flags& flags);
  static bool needs_new_plan(const Flags& flags);
  // Collective. A BucketReducer with a slot for each parameter that has or wants one, or that a
  // peer `needs` one for. Throws a MismatchError if the ranks' models differ.
  std::unique_ptr<BucketReducer> plan(const std::shared_ptr<Channel>& channel,
                                      const std::function<bool(const Parameter&)>& needs = {});

 private:
  const Parameter* counterpart(const std::string& name, const at::Tensor& tensor);
  void list();

  Options options_;
  const LateRule late_rule_;
  std::vector<Parameter> parameters_;
  std::unordered_map<Identity, Parameter*> by_identity_;
  std::unordered_map<std::string_view, Parameter*> by_name_;
  std::vector<Parameter*> listed_;
  std::set<std::string> judged_;  // names that a warning has had
  bool matched_ = false;
};

}  // namespace brigade::ddp
