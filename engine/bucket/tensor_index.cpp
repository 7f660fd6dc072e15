#include "bucket/tensor_index.h"

#include <brigade/error.h>

#include <algorithm>
#include <array>
#include <numeric>

namespace brigade {
namespace {

std::string encode(const Facts& facts) {
  std::vector<std::string> fields;
  for (const auto& [name, fact] : facts) fields.insert(fields.end(), {name, fact});
  return join_fields(fields);
}

Facts decode(const std::string& text) {
  const auto fields = split_fields(text);
  Facts facts;
  for (std::size_t i = 0; i + 1 < fields.size(); i += 2) facts.emplace(fields[i], fields[i + 1]);
  return facts;
}

std::string describe_cuts(const Options& options) {
  if (options.bucket_bytes) return cat(*options.bucket_bytes, " bytes");
  if (options.bucket_tensors) return cat(*options.bucket_tensors, " tensors");
  if (options.bucket_auto) return "auto";
  if (options.plan) return "a saved plan";
  if (!options.bucket_splits) return "the default";
  std::string text = "splits at";
  for (const auto split : *options.bucket_splits) text += cat(" ", split);
  return text;
}

// Each rank has its own GPUs, so those are numbered as they appear.
std::string describe_device(DeviceId device, std::vector<DeviceId>& seen) {
  if (device.kind == DeviceId::Kind::host) return "cpu";
  const auto place = std::find(seen.begin(), seen.end(), device) - seen.begin();
  if (place == std::ssize(seen)) seen.push_back(device);
  return place == 0 ? "the rank's GPU" : cat("the rank's GPU number ", place + 1);
}

}  // namespace

std::string difference(const Membership& members, int source, const Facts& first,
                       const Facts& facts) {
  const std::string rank = members.describe(members.rank);
  const std::string root = members.describe(source);
  for (const auto& [name, fact] : first) {
    const auto mine = facts.find(name);
    if (mine == facts.end()) return cat(name, " is on ", root, " but not on ", rank);
    if (mine->second != fact) {
      return cat(name, " is (", fact, ") on ", root, " but (", mine->second, ") on ", rank);
    }
  }
  for (const auto& [name, fact] : facts) {
    if (!first.contains(name)) return cat(name, " is on ", rank, " but not on ", root);
  }
  return {};
}

void verify_facts(Channel& channel, const Facts& facts, const char* advice) {
  const std::string text = encode(facts);
  if (channel.all_equal(text)) return;
  const Facts first = decode(channel.broadcast(text, 0));
  throw_first_difference(channel, difference(channel.members(), 0, first, facts), advice);
}

void throw_first_difference(Channel& channel, const std::string& mine, const char* advice) {
  auto all = channel.all_gather(mine);
  std::erase(all, "");
  throw MismatchError(cat("the ranks of group \"", channel.members().name,
                          "\" do not agree: ", all.at(0), ". ", advice));
}

TensorIndex::TensorIndex(Channel& channel, std::span<const TensorEntry> tensors,
                         const Options& options)
    : sorted_(tensors.size()), sorted_place_(tensors.size()) {
  for (const TensorEntry& tensor : tensors) names.push_back(tensor.name);
  std::iota(sorted_.begin(), sorted_.end(), 0);
  std::sort(sorted_.begin(), sorted_.end(),
            [&](std::size_t a, std::size_t b) { return tensors[a].name < tensors[b].name; });

  constexpr std::array accumulations{"automatic", "fp32", "native"};
  Facts facts{
      {"the bucket size", describe_cuts(options)},
      {"the option average", options.average ? "on" : "off"},
      {"the option statistics_eps", options.statistics_eps ? cat(*options.statistics_eps) : "off"},
      {"the option accumulate", accumulations.at(static_cast<std::size_t>(options.accumulate))}};
  std::vector<DeviceId> devices;
  for (std::size_t place = 0; place < sorted_.size(); ++place) {
    const TensorEntry& tensor = tensors[sorted_[place]];
    sorted_place_[sorted_[place]] = place;
    facts.emplace(
        cat("tensor ", tensor.name),
        cat(tensor.count, " x ", name_of(tensor.type),
            tensor.codec->leaves_alone(tensor.type) ? "" : cat(" sent as ", tensor.codec->name()),
            " on ", describe_device(tensor.device, devices), tensor.arrangement.empty() ? "" : ", ",
            tensor.arrangement, tensor.planned ? "" : ", not in a bucket"));
  }
  for (std::size_t id = 0; options.plan && id < options.plan->buckets.size(); ++id) {
    for (const auto& tensor : options.plan->buckets[id]) {
      facts.emplace(cat("the saved plan's bucket for ", tensor.name), cat(id));
    }
  }
  verify_facts(channel, facts);
}

std::vector<std::size_t> TensorIndex::adopt_order(Channel& channel,
                                                  std::vector<std::size_t> order) const {
  for (std::size_t& index : order) index = channel.members().rank == 0 ? sorted_place_[index] : 0;
  channel.allreduce_or<std::size_t>(order);
  for (std::size_t& index : order) index = sorted_.at(index);
  return order;
}

}  // namespace brigade
