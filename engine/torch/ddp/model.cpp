#include "torch/ddp/model.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "bucket/precision.h"

namespace brigade::ddp {

Model::Model(const std::vector<ParameterInfo>& parameters, Options options)
    : options_(std::move(options)) {
  std::vector<TensorEntry> entries;
  for (const ParameterInfo& info : parameters) {
    const Tracked& parameter = parameters_.emplace_back(info);
    if (parameter.wants_slot()) parameter.require_number_type();
    entries.push_back(parameter.make_entry());
    entries.back().normalization = info.normalization;
  }
  BucketReducer::check(entries, options_);
  assign_wire_types(entries, options_);
  for (std::size_t i = 0; i < entries.size(); ++i) parameters_[i].entry = std::move(entries[i]);
}

bool Model::is(const std::vector<at::Tensor>& tensors) const {
  return std::equal(parameters_.begin(), parameters_.end(), tensors.begin(), tensors.end(),
                    [](const Tracked& known, const at::Tensor& now) { return known.is(now); });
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

bool Buffers::changed() const {
  return !std::equal(buffers_.begin(), buffers_.end(), verified_.begin(), verified_.end(),
                     [](const NamedTensor& now, const Shape& then) {
                       return now.name == then.name && now.tensor.scalar_type() == then.type &&
                              now.tensor.sizes() == then.sizes;
                     });
}

void Buffers::verify(Channel& channel) {
  Facts facts;
  add_facts(facts, "buffer", buffers_);
  verify_facts(channel, facts);
  verified_.clear();
  for (const auto& [name, tensor] : buffers_) {
    verified_.push_back({name, tensor.scalar_type(), tensor.sizes().vec()});
  }
}

}  // namespace brigade::ddp
