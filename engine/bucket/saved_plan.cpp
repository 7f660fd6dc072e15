#include "bucket/saved_plan.h"

#include <brigade/error.h>

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <fstream>
#include <nlohmann/json.hpp>
#include <unordered_map>

#include "core/encoding.h"
#include "core/system.h"
#include "core/text.h"

namespace brigade {
namespace {

using Json = nlohmann::json;
using Tensors = std::vector<ReducerPlan::Tensor>;

constexpr int format_version = 1;
// A plan takes about 60 bytes and its name for each tensor, and is nested four deep.
constexpr std::size_t most_bytes = 256 << 20;
constexpr int most_depth = 32;

Json encode(const Tensors& tensors) {
  Json list = Json::array();
  for (const auto& [name, count] : tensors) list.push_back({{"name", name}, {"elements", count}});
  return list;
}

// Follows the text's syntax and depth, and builds nothing. The parser's own callback could check
// the depth too, but with a callback the parser takes quadratic time over a long list of objects.
struct SyntaxCheck final : Json::json_sax_t {
  bool null() override { return true; }
  bool boolean(bool) override { return true; }
  bool number_integer(number_integer_t) override { return true; }
  bool number_unsigned(number_unsigned_t) override { return true; }
  bool number_float(number_float_t, const string_t&) override { return true; }
  bool string(string_t&) override { return true; }
  bool binary(binary_t&) override { return true; }
  bool key(string_t&) override { return true; }
  bool start_object(std::size_t size) override { return start_array(size); }
  bool end_object() override { return end_array(); }
  bool start_array(std::size_t) override {
    if (++depth > most_depth) throw UsageError(cat("it is nested over ", most_depth, " deep"));
    return true;
  }
  bool end_array() override { return --depth >= 0; }
  bool parse_error(std::size_t byte, const std::string&, const Json::exception&) override {
    throw UsageError(cat("its JSON is damaged or cut short at byte ", byte));
  }

  int depth = 0;
};

using HasType = bool (Json::*)() const noexcept;

const Json& field(const Json& object, const char* key, HasType has_type, const char* type) {
  const auto found = object.find(key);
  if (found == object.end()) throw UsageError(cat('"', key, "\" is missing"));
  if (!((*found).*has_type)()) throw UsageError(cat('"', key, "\" is not ", type));
  return *found;
}

double number(const Json& object, const char* key) {
  return field(object, key, &Json::is_number, "a number").get<double>();
}

std::size_t whole_number(const Json& object, const char* key) {
  const double value = number(object, key);
  if (value < 0 || value > 0x1p53 || value != std::floor(value)) {
    throw UsageError(cat('"', key, "\" is ", value, ", not a whole number from 0 to 2^53"));
  }
  return static_cast<std::size_t>(value);
}

Tensors decode(const Json& list) {
  if (!list.is_array()) throw UsageError("a bucket is not a list of tensors");
  Tensors tensors;
  for (const Json& one : list) {
    tensors.push_back({field(one, "name", &Json::is_string, "a string").get<std::string>(),
                       whole_number(one, "elements")});
  }
  return tensors;
}

ReducerPlan decode_version_1(const Json& json) {
  ReducerPlan plan;
  for (const Json& bucket : field(json, "buckets", &Json::is_array, "a list")) {
    plan.buckets.push_back(decode(bucket));
  }
  if (json.contains("others"))
    plan.others = decode(field(json, "others", &Json::is_array, "a list"));
  if (json.contains("estimate")) {
    const Json& found = field(json, "estimate", &Json::is_object, "an object");
    plan.estimate = {{number(found, "latency_seconds"), number(found, "seconds_per_byte"),
                      field(found, "overlaps", &Json::is_boolean, "true or false").get<bool>()},
                     number(found, "backward_seconds"),
                     number(found, "step_seconds")};
  }
  return plan;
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
  if (text.size() > most_bytes) {
    throw UsageError(
        cat(source, " is larger than a plan may be, ", describe_bytes(most_bytes), "."));
  }
  std::size_t version = 0;
  try {
    const std::string utf8 = text_of(text);
    SyntaxCheck check;
    Json::sax_parse(utf8, &check);
    const Json json = Json::parse(utf8);
    if (field(json, "format", &Json::is_string, "a string") != "brigade plan") {
      throw UsageError(R"("format" is not "brigade plan")");
    }
    version = whole_number(json, "version");
    if (version <= format_version) return decode_version_1(json);
  } catch (const UsageError& error) {
    throw UsageError(cat(source, " is not a plan that brigade saved: ", error.what(), "."));
  }
  throw UsageError(cat(source, " is a plan in format ", version, ", and this brigade reads ",
                       "formats up to ", format_version, ". Upgrade brigade."));
}

void ReducerPlan::save(const std::string& path) const { write_file(path, encode_plan(*this)); }

ReducerPlan ReducerPlan::load(const std::string& path) {
  std::ifstream file(path);
  std::string text;
  for (std::string piece(1 << 16, '\0'); file && text.size() <= most_bytes;) {
    file.read(piece.data(), std::ssize(piece));
    text.append(piece, 0, file.gcount());
  }
  if (!file && !file.eof()) {
    throw UsageError(cat("cannot read ", path, ": ", describe_errno(errno), "."));
  }
  return decode_plan(text, path);
}

}  // namespace brigade
