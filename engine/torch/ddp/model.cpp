#include "torch/ddp/model.h"

#include <algorithm>
#include <utility>

#include "bucket/precision.h"
#include "bucket/refit.h"

namespace brigade::ddp {
namespace {

std::string describe_names(const std::set<std::string>& names) {
  constexpr std::size_t most_shown = 20;
  std::string text;
  std::size_t shown = 0;
  for (const std::string& name : names) {
    if (shown == most_shown) return cat(text, " and ", names.size() - shown, " more parameters");
    text += cat(shown++ == 0 ? "" : ", ", name);
  }
  return text;
}

}  // namespace

Model::Model(const std::vector<ParameterInfo>& parameters, Options options, bool changed,
             UnfreezeRule rule)
    : options_(std::move(options)),
      unfreeze_rule_(rule),
      parameters_(parameters.begin(), parameters.end()) {
  std::vector<TensorEntry> entries;
  for (Parameter& parameter : parameters_) {
    by_identity_.emplace(identity_of(parameter.tensor), &parameter);
    by_name_.emplace(parameter.name, &parameter);
    entries.push_back(parameter.entry);
    if (rule == UnfreezeRule::compared && !parameter.tensor.requires_grad())
      parameter.standing = Parameter::Standing::frozen;
  }
  update_listed();
  if (changed) refit(options_, entries);
  BucketReducer::check(entries, options_);
  assign_wire_types(entries, options_);
  for (std::size_t i = 0; i < entries.size(); ++i) parameters_[i].entry.codec = entries[i].codec;
}

void Model::update_listed() {
  listed_.clear();
  for (const auto& [name, parameter] : by_name_) {
    if (parameter->is_listed()) listed_.push_back(parameter);
  }
}

std::vector<NamedTensor> Model::named() const {
  std::vector<NamedTensor> tensors;
  for (const Parameter& parameter : parameters_)
    tensors.push_back({parameter.name, parameter.tensor});
  return tensors;
}

Parameter* Model::find(Identity tensor) {
  const auto found = by_identity_.find(tensor);
  return found == by_identity_.end() ? nullptr : found->second;
}

// The same tensor, or else the one of that name. Null if there is neither, or its shape differs.
const Parameter* Model::counterpart(const std::string& name, const at::Tensor& tensor) {
  const Parameter* known = find(identity_of(tensor));
  if (known == nullptr && by_name_.contains(name)) known = by_name_[name];
  return known != nullptr && tensor.sizes() == known->sizes ? known : nullptr;
}

bool Model::is(const std::vector<NamedTensor>& tensors) const {
  return std::ranges::equal(parameters_, tensors,
                            [](const Parameter& known, const NamedTensor& now) {
                              return known.name == now.name && known.is(now.tensor);
                            });
}

bool Model::is_outgrown_by(const std::vector<NamedTensor>& tensors) {
  if (unfreeze_rule_ == UnfreezeRule::compared) return false;
  return std::ranges::any_of(tensors, [&](const NamedTensor& now) {
    return now.tensor.requires_grad() && counterpart(now.name, now.tensor) == nullptr;
  });
}

void Model::inherit_from(Model& earlier) {
  using enum Parameter::Standing;
  warned_about_ = earlier.warned_about_;
  for (Parameter& parameter : parameters_) {
    const Parameter* before = earlier.counterpart(parameter.name, parameter.tensor);
    const bool same = before != nullptr && before->tensor.is_same(parameter.tensor);
    if (unfreeze_rule_ == UnfreezeRule::synchronized) {
      parameter.is_new = !same || before->is_new;
    } else if (before != nullptr && (same || before->standing != averaged)) {
      parameter.standing = before->standing;
    } else {
      parameter.standing = late;
    }
  }
  update_listed();
}

void Model::sync_new(Channel& channel, int source) {
  std::vector<std::uint8_t> is_new;
  for (Parameter* parameter : listed_) is_new.push_back(parameter->is_new ? 1 : 0);
  channel.allreduce_or<std::uint8_t>(is_new);
  std::vector<NamedTensor> tensors;
  for (std::size_t i = 0; i < listed_.size(); ++i) {
    if (is_new[i] == 0) continue;
    listed_[i]->is_new = false;
    tensors.push_back({listed_[i]->name, listed_[i]->tensor});
  }
  sync_tensors(channel, std::move(tensors), source);
}

void Model::judge_unfrozen(Channel& channel) {
  std::vector<std::string> facts;  // a name and a description in turn
  for (const auto& [name, parameter] : by_name_) {
    if (!parameter->awaits_verdict()) continue;
    std::string description = parameter->entry.arrangement;
    for (const NamedTensor& part : unwrapped({{parameter->name, parameter->tensor}}))
      description += cat(" ", checksum_of(part.tensor));
    facts.insert(facts.end(), {parameter->name, description});
  }
  const auto all = channel.all_gather(join_fields(facts));
  const bool equal = std::ranges::count(all, all.front()) == std::ssize(all);
  std::set<std::string> names;
  for (const std::string& text : all) {
    const auto theirs = split_fields(text);
    for (std::size_t i = 0; i < theirs.size(); i += 2) names.insert(theirs[i]);
  }

  using enum Parameter::Standing;
  for (Parameter& parameter : parameters_) {
    if (names.contains(parameter.name)) parameter.standing = equal ? averaged : own;
  }
  update_listed();
  // A script may replace a parameter in every step.
  if (equal && std::ranges::includes(warned_about_, names)) return;
  warned_about_.insert(names.begin(), names.end());
  if (channel.members().rank != 0 || channel.members().size() == 1) return;
  channel.members().log.warning(
      describe_names(names), " became trainable after the model was wrapped. ",
      equal ? "They are equal on all ranks, so their gradients are averaged, which torch's wrapper "
              "would not do. To keep them each rank's own, name them in the module's "
              "_ddp_params_and_buffers_to_ignore before wrapping."
            : "They differ between ranks, so they stay each rank's own and are not averaged, as "
              "under torch's wrapper. To have them averaged, wrap the model again.");
}

void Model::match(const BucketReducer& reducer) {
  const auto planned = reducer.tensors();
  std::unordered_map<std::string_view, std::size_t> indices;
  for (std::size_t i = 0; i < planned.size(); ++i) indices.emplace(planned[i].name, i);
  matched_ = listed_.size() == planned.size();
  for (Parameter& parameter : parameters_) {
    const TensorEntry& now = parameter.entry;
    const auto found = indices.find(now.name);
    const TensorEntry* then = found == indices.end() ? nullptr : &planned[found->second];
    const bool same = parameter.is_listed() && then != nullptr &&
                      then->arrangement == now.arrangement && then->codec == now.codec &&
                      then->device == now.device;
    parameter.index = same ? found->second : Parameter::unknown;
    parameter.has_slot = same && then->planned;
    matched_ &= same || !parameter.is_listed();
  }
}

void Model::set_flags(Flags& flags) const {
  if (!matched_) flags.set(RoundFlag::model_changed);
  for (const Parameter& parameter : parameters_) {
    if (parameter.is_new) flags.set(RoundFlag::new_parameters);
    if (parameter.awaits_verdict()) flags.set(RoundFlag::unfrozen_parameters);
  }
}

bool Model::needs_verdict(const Flags& flags) {
  return flags.has(RoundFlag::unfrozen_parameters) && flags.is_joint_step();
}

bool Model::needs_new_plan(const Flags& flags) {
  return needs_verdict(flags) || flags.has(RoundFlag::model_changed) ||
         flags.any_tensor_has(GradFlag::unplanned);
}

std::unique_ptr<BucketReducer> Model::plan(const std::shared_ptr<Channel>& channel,
                                           const std::function<bool(const Parameter&)>& needs) {
  std::vector<TensorEntry> entries;
  for (const Parameter& parameter : parameters_) {
    if (!parameter.is_listed()) continue;
    entries.emplace_back(parameter.entry).planned =
        parameter.is_averaged() &&
        (parameter.has_slot || parameter.wants_slot() || (needs && needs(parameter)));
  }
  if (entries.empty()) {
    throw UsageError(
        "every parameter has been replaced since the model was wrapped, and not by the same values "
        "on all ranks, so nothing is left to average. Wrap the model again.");
  }
  Options options = options_;
  if (entries.size() < parameters_.size()) refit(options, entries);
  auto reducer = std::make_unique<BucketReducer>(channel, std::move(entries), options);
  match(*reducer);
  return reducer;
}

}  // namespace brigade::ddp
