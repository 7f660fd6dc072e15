#include "torch/ddp/model.h"

#include <algorithm>
#include <utility>

#include "bucket/precision.h"
#include "bucket/refit.h"

namespace brigade::ddp {

Model::Model(const std::vector<ParameterInfo>& parameters, Options options, bool changed)
    : options_(std::move(options)), parameters_(parameters.begin(), parameters.end()) {
  std::vector<TensorEntry> entries;
  for (Parameter& parameter : parameters_) {
    by_identity_.emplace(identity_of(parameter.tensor), &parameter);
    by_name_.emplace(parameter.name, &parameter);
    entries.push_back(parameter.entry);
  }
  if (changed) refit(options_, entries);
  BucketReducer::check(entries, options_);
  assign_wire_types(entries, options_);
  for (std::size_t i = 0; i < entries.size(); ++i) parameters_[i].entry.wire = entries[i].wire;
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
  return std::ranges::any_of(tensors, [&](const NamedTensor& now) {
    return now.tensor.requires_grad() && counterpart(now.name, now.tensor) == nullptr;
  });
}

void Model::follow(Model& earlier) {
  using enum Parameter::Novelty;
  for (Parameter& parameter : parameters_) {
    const Parameter* before = earlier.counterpart(parameter.name, parameter.tensor);
    const bool same = before != nullptr && before->tensor.is_same(parameter.tensor);
    parameter.novelty =
        before == nullptr ? added : std::max(before->novelty, same ? none : replaced);
  }
}

void Model::sync_new(Channel& channel, int source) {
  std::vector<Parameter*> sorted;
  for (Parameter& parameter : parameters_) sorted.push_back(&parameter);
  std::ranges::sort(sorted, {}, &Parameter::name);
  std::vector<std::uint8_t> is_new;
  for (Parameter* parameter : sorted) is_new.push_back(parameter->is_new() ? 1 : 0);
  channel.allreduce_or<std::uint8_t>(is_new);
  std::vector<NamedTensor> tensors;
  for (std::size_t i = 0; i < sorted.size(); ++i) {
    if (is_new[i] == 0) continue;
    sorted[i]->novelty = Parameter::Novelty::none;
    tensors.push_back({sorted[i]->name, sorted[i]->tensor});
  }
  sync_tensors(channel, std::move(tensors), source);
}

void Model::match(const BucketReducer& reducer) {
  const auto planned = reducer.tensors();
  std::unordered_map<std::string_view, std::size_t> indices;
  for (std::size_t i = 0; i < planned.size(); ++i) indices.emplace(planned[i].name, i);
  matched_ = parameters_.size() == planned.size();
  for (Parameter& parameter : parameters_) {
    const TensorEntry& now = parameter.entry;
    const auto found = indices.find(now.name);
    const TensorEntry* then = found == indices.end() ? nullptr : &planned[found->second];
    const bool same = then != nullptr && then->arrangement == now.arrangement &&
                      then->wire == now.wire && then->device == now.device;
    parameter.index = same ? found->second : Parameter::unknown;
    parameter.has_slot = same && then->planned;
    matched_ &= same;
  }
}

std::unique_ptr<BucketReducer> Model::plan(const std::shared_ptr<Channel>& channel,
                                           const std::function<bool(const Parameter&)>& needs) {
  std::vector<TensorEntry> entries;
  for (const Parameter& parameter : parameters_) {
    entries.emplace_back(parameter.entry).planned =
        parameter.has_slot || parameter.wants_slot() || (needs && needs(parameter));
  }
  auto reducer = std::make_unique<BucketReducer>(channel, std::move(entries), options_);
  match(*reducer);
  return reducer;
}

}  // namespace brigade::ddp
