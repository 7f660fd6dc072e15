#include "bucket/saved_plan.h"

#include <brigade/error.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <nlohmann/json.hpp>
#include <unordered_map>

#include "core/system.h"
#include "core/text.h"

namespace brigade {
namespace {

using Json = nlohmann::json;
using Tensors = std::vector<ReducerPlan::Tensor>;

constexpr int format_version = 1;

Json encode(const Tensors& tensors) {
  Json list = Json::array();
  for (const auto& [name, count] : tensors) list.push_back({{"name", name}, {"elements", count}});
  return list;
}

Tensors decode(const Json& list) {
  Tensors tensors;
  for (const Json& one : list.get_ref<const Json::array_t&>()) {
    tensors.push_back({one.at("name").get<std::string>(), one.at("elements").get<std::size_t>()});
  }
  return tensors;
}

[[noreturn]] void refuse(const std::string& difference) {
  throw UsageError(cat("the plan was made for another model: ", difference,
                       ". Let this model find its own, with an automatic bucket size."));
}

}  // namespace

ReducerPlan describe_plan(std::span<const TensorEntry> tensors, const Plan& plan) {
  ReducerPlan result;
  for (const BucketPlan& bucket : plan) {
    Tensors& named = result.buckets.emplace_back();
    for (const Slot& slot : bucket.slots) {
      named.push_back({tensors[slot.tensor].name, tensors[slot.tensor].count});
    }
  }
  for (const TensorEntry& tensor : tensors) {
    if (!tensor.planned) result.others.push_back({tensor.name, tensor.count});
  }
  return result;
}

Cuts unfold_plan(const ReducerPlan& plan, std::span<const TensorEntry> tensors) {
  Cuts cuts;
  std::vector<const ReducerPlan::Tensor*> listed;
  std::unordered_map<std::string_view, std::size_t> positions;
  const auto take = [&](const Tensors& bucket) {
    if (!bucket.empty() && !listed.empty()) {
      cuts.splits.push_back(std::ssize(tensors) - 1 - std::ssize(listed));
    }
    for (const auto& tensor : bucket) {
      if (!positions.emplace(tensor.name, listed.size()).second) {
        throw UsageError(cat("the plan lists ", tensor.name, " twice. Keep one."));
      }
      listed.push_back(&tensor);
    }
  };
  std::ranges::for_each(plan.buckets, take);
  take(plan.others);
  std::ranges::reverse(cuts.splits);

  cuts.order.assign(listed.size(), tensors.size());
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    const TensorEntry& tensor = tensors[index];
    const auto found = positions.find(tensor.name);
    if (found == positions.end()) refuse(cat(tensor.name, " is in this model but not in the plan"));
    if (const std::size_t count = listed[found->second]->count; count != tensor.count) {
      refuse(cat(tensor.name, " has ", tensor.count, " elements here but ", count, " in the plan"));
    }
    cuts.order[found->second] = index;
  }
  if (const auto extra = std::ranges::find(cuts.order, tensors.size()); extra != cuts.order.end()) {
    refuse(cat(listed[extra - cuts.order.begin()]->name, " is in the plan but not in this model"));
  }
  return cuts;
}

std::string encode_plan(const ReducerPlan& plan) {
  Json json{{"format", "brigade plan"},
            {"version", format_version},
            {"buckets", Json::array()},
            {"others", encode(plan.others)}};
  for (const Tensors& bucket : plan.buckets) json["buckets"].push_back(encode(bucket));
  if (const auto& estimate = plan.estimate) {
    json["estimate"] = {{"latency_seconds", estimate->cost.latency},
                        {"seconds_per_byte", estimate->cost.seconds_per_byte},
                        {"overlaps", estimate->cost.overlaps},
                        {"backward_seconds", estimate->backward},
                        {"step_seconds", estimate->step}};
  }
  try {
    return json.dump(1) + "\n";
  } catch (const Json::exception& error) {
    throw UsageError(cat("a plan needs tensor names in UTF-8: ", error.what()));
  }
}

ReducerPlan decode_plan(const std::string& text, const std::string& source) {
  try {
    const Json json = Json::parse(text);
    if (!json.is_object() || json.value("format", "") != "brigade plan") {
      throw UsageError(cat(source, " is not a plan that brigade saved."));
    }
    if (const int version = json.at("version").get<int>(); version > format_version) {
      throw UsageError(cat(source, " is a plan in format ", version, ", and this brigade reads ",
                           "formats up to ", format_version, ". Upgrade brigade."));
    }
    ReducerPlan plan;
    for (const Json& bucket : json.at("buckets")) plan.buckets.push_back(decode(bucket));
    plan.others = decode(json.value("others", Json::array()));
    if (const auto found = json.find("estimate"); found != json.end()) {
      const auto number = [&](const char* key) { return found->at(key).get<double>(); };
      plan.estimate = {{number("latency_seconds"), number("seconds_per_byte"),
                        found->at("overlaps").get<bool>()},
                       number("backward_seconds"),
                       number("step_seconds")};
    }
    return plan;
  } catch (const Json::exception& error) {
    throw UsageError(cat(source, " is not a plan that brigade saved: ", error.what()));
  }
}

void ReducerPlan::save(const std::string& path) const { write_file(path, encode_plan(*this)); }

ReducerPlan ReducerPlan::load(const std::string& path) {
  std::ifstream file(path);
  if (!file) throw UsageError(cat("cannot read ", path, ": ", describe_errno(errno), "."));
  return decode_plan(cat(file.rdbuf()), path);
}

}  // namespace brigade
