// A module's parameters as they are now, matched to the plan that the ranks agreed on. When the
// script changes the module, a new Model takes this one's place. A Model is used under its
// reducer's lock.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <set>
#include <unordered_map>
#include <vector>

#include "bucket/flags.h"
#include "bucket/reducer.h"
#include "torch/ddp/parameter.h"

namespace brigade::ddp {

// What happens to a parameter that becomes trainable after wrapping.
enum class UnfreezeRule : std::uint8_t {
  synchronized,  // it takes rank 0's values, and is averaged
  compared,      // for a script that was written for stock DDP: see Model::judge_unfrozen()
};

class Model {
 public:
  // Makes no call to a peer. Bad options are a UsageError. If the model may have `changed` since
  // the options were given, they are first fitted to the model.
  Model(const std::vector<ParameterInfo>& parameters, Options options, bool changed,
        UnfreezeRule rule);

  std::span<Parameter> parameters() { return parameters_; }
  // The parameters that the plan knows, in the order of their names. The list is the same on all
  // ranks.
  std::span<Parameter* const> listed() const { return listed_; }
  std::vector<NamedTensor> named() const;
  UnfreezeRule unfreeze_rule() const { return unfreeze_rule_; }
  const Options& options() const { return options_; }
  // Null for a tensor that is no parameter of this model.
  Parameter* find(Identity tensor);

  // Whether `tensors` are still the parameters, each of the same type and shape.
  bool is(const std::vector<NamedTensor>& tensors) const;
  // Whether one of `tensors` trains, and was added or resized. A tensor of a known name and shape
  // does not count, as it may be only borrowed for a forward.
  bool is_outgrown_by(const std::vector<NamedTensor>& tensors);

  // For a model that takes the place of `earlier`: marks the parameters that are new.
  void inherit_from(Model& earlier);
  // Collective. A parameter that is new on any rank takes its values from the rank `source`.
  void sync_new(Channel& channel, int source);

  // Collective. Stock DDP leaves a parameter that became trainable after wrapping to its rank. That
  // may be a mistake, or a private expert. So the parameters that await a verdict are averaged from
  // now on if all ranks have the same ones with the same values. Otherwise they all stay each
  // rank's own. The plan no longer fits afterwards.
  void judge_unfrozen(Channel& channel);

  // Finds the parameters in a plan that may have been made for another state of the model.
  void match(const BucketReducer& reducer);
  // As a round closes: tells the peers how this rank's model has changed.
  void set_flags(Flags& flags) const;
  // From all ranks' flags: whether the close must call judge_unfrozen(), and whether it must call
  // plan().
  static bool needs_verdict(const Flags& flags);
  static bool needs_new_plan(const Flags& flags);
  // Collective. A BucketReducer with a slot for each parameter that has or wants one, or that a
  // peer `needs` one for. Throws a MismatchError if the ranks' models differ.
  std::unique_ptr<BucketReducer> plan(const std::shared_ptr<Channel>& channel,
                                      const std::function<bool(const Parameter&)>& needs = {});

 private:
  const Parameter* counterpart(const std::string& name, const at::Tensor& tensor);
  void update_listed();

  Options options_;
  const UnfreezeRule unfreeze_rule_;
  std::vector<Parameter> parameters_;
  std::unordered_map<Identity, Parameter*> by_identity_;
  std::map<std::string_view, Parameter*> by_name_;
  std::vector<Parameter*> listed_;
  std::set<std::string> warned_about_;  // by judge_unfrozen()
  bool matched_ = false;                // the plan fits these parameters
};

}  // namespace brigade::ddp
