#include "torch/ddp/model.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "bucket/precision.h"
#include "bucket/refit.h"

namespace brigade::ddp {

Model::Model(const std::vector<ParameterInfo>& parameters, Options options, bool changed)
    : options_(std::move(options)) {
  std::vector<TensorEntry> entries;
  for (const ParameterInfo& info : parameters) {
    const Tracked& parameter = parameters_.emplace_back(info);
    if (parameter.wants_slot()) parameter.require_averageable();
    entries.push_back(parameter.make_entry());
    entries.back().normalization = info.normalization;
  }
  for (Tracked& parameter : parameters_)
    by_identity_.emplace(identity_of(parameter.tensor()), &parameter);
  if (changed) refit(options_, entries);
  BucketReducer::check(entries, options_);
  assign_wire_types(entries, options_);
  for (std::size_t i = 0; i < entries.size(); ++i) parameters_[i].entry = std::move(entries[i]);
}

Tracked* Model::find(Identity tensor) {
  const auto found = by_identity_.find(tensor);
  return found == by_identity_.end() ? nullptr : found->second;
}

bool Model::is(const std::vector<NamedTensor>& tensors) const {
  return std::equal(parameters_.begin(), parameters_.end(), tensors.begin(), tensors.end(),
                    [](const Tracked& known, const NamedTensor& now) {
                      return known.name() == now.name && known.is(now.tensor);
                    });
}

void Model::match(const BucketReducer& engine) {
  const auto planned = engine.tensors();
  std::unordered_map<std::string_view, std::size_t> by_name;
  for (std::size_t i = 0; i < planned.size(); ++i) by_name.emplace(planned[i].name, i);

  matched_ = parameters_.size() == planned.size();
  for (Tracked& parameter : parameters_) {
    const TensorEntry& now = parameter.entry;
    const auto found = by_name.find(now.name);
    const TensorEntry* then = found == by_name.end() ? nullptr : &planned[found->second];
    const bool same = then != nullptr && then->layout == now.layout && then->wire == now.wire &&
                      then->device == now.device;
    parameter.index = same ? found->second : Tracked::unknown;
    parameter.has_slot = same && then->planned;
    matched_ &= same;
  }
}

std::unique_ptr<BucketReducer> Model::plan(const std::shared_ptr<Channel>& channel) {
  std::vector<TensorEntry> entries;
  for (const Tracked& parameter : parameters_) {
    entries.push_back(parameter.entry);
    entries.back().planned = parameter.has_slot || parameter.promised || parameter.wants_slot();
  }
  auto engine = std::make_unique<BucketReducer>(channel, std::move(entries), options_);
  match(*engine);
  return engine;
}

void Model::follow(Model& earlier) {
  using Novelty = Tracked::Novelty;
  std::unordered_map<std::string_view, const Tracked*> by_name;
  for (const Tracked& parameter : earlier.parameters_)
    by_name.emplace(parameter.name(), &parameter);
  for (Tracked& parameter : parameters_) {
    const Tracked* same = earlier.find(identity_of(parameter.tensor()));
    const Tracked* before = same != nullptr ? same : by_name[parameter.name()];
    if (before == nullptr || before->sizes() != parameter.sizes()) {
      parameter.novelty = Novelty::added;
    } else {
      parameter.novelty =
          std::max(before->novelty, same != nullptr ? Novelty::none : Novelty::replaced);
    }
  }
}

bool Model::has_new() const { return std::ranges::any_of(parameters_, &Tracked::is_new); }

void Model::sync_new(Channel& channel, int source) {
  std::vector<Tracked*> sorted;
  for (Tracked& parameter : parameters_) sorted.push_back(&parameter);
  std::ranges::sort(sorted, {}, &Tracked::name);
  std::vector<std::uint8_t> is_new;
  for (Tracked* parameter : sorted) is_new.push_back(parameter->is_new() ? 1 : 0);
  channel.allreduce_or<std::uint8_t>(is_new);
  std::vector<NamedTensor> tensors;
  for (std::size_t i = 0; i < sorted.size(); ++i) {
    if (is_new[i] == 0) continue;
    sorted[i]->novelty = Tracked::Novelty::none;
    tensors.push_back({sorted[i]->name(), sorted[i]->tensor()});
  }
  sync_tensors(channel, std::move(tensors), source);
}

}  // namespace brigade::ddp
