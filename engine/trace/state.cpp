#include "trace/state.h"

#include <brigade/error.h>

#include <algorithm>
#include <chrono>
#include <nlohmann/json.hpp>
#include <sstream>

#include "core/text.h"

// An op log without a head has null in its place.
template <>
struct nlohmann::adl_serializer<std::optional<brigade::trace::OpRecord>> {
  static void to_json(auto& value, const std::optional<brigade::trace::OpRecord>& task) {
    if (task) value = *task;
  }
  static void from_json(const auto& value, std::optional<brigade::trace::OpRecord>& task) {
    if (!value.is_null()) value.get_to(task.emplace());
  }
};

namespace brigade::trace {
namespace {

using Json = nlohmann::json;

constexpr const char* dump_format = "brigade-trace";
constexpr int dump_version = 1;

// In the order of their enums.
constexpr std::array outcome_names{"pending", "completed", "aborted"};
constexpr std::array fate_names{"alive", "left", "exited", "dead", "frozen", "silent", "unknown"};

template <class Enum>
Enum named(std::span<const char* const> names, const std::string& name) {
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) throw UsageError(cat("\"", name, "\" is no state of a rank or task"));
  return static_cast<Enum>(found - names.begin());
}

// Names and messages are the user's, and need not be UTF-8.
std::string line_of(const Json& value) {
  return value.dump(-1, ' ', true, Json::error_handler_t::replace);
}

// The form of the field with this `key`. Each record has an overload of its own, further down.
template <class Value>
Json form_of(const Value&, std::string_view key) {
  if (std::is_same_v<Value, int>) return key == "rank" ? "rank" : "int32";
  if (std::is_same_v<Value, std::int64_t>)
    return key == "bucket" || key == "step" ? "int64" : "time";
  if (std::is_same_v<Value, std::uint64_t>) return "uint64";
  if (std::is_same_v<Value, double>) return "seconds";
  if (std::is_same_v<Value, bool>) return "boolean";
  return "string";
}

Json form_of(const Runs&, std::string_view) { return "runs"; }

template <class Value>
Json form_of(const std::vector<Value>&, std::string_view key) {
  return Json::array({form_of(Value{}, key)});
}

template <class Value>
Json form_of(const std::optional<Value>&, std::string_view key) {
  return Json::array({form_of(Value{}, key), nullptr});
}

}  // namespace

// NOLINTBEGIN(misc-use-internal-linkage): the library finds these in the types' own namespace
void to_json(Json& value, Outcome outcome) { value = outcome_names.at(static_cast<int>(outcome)); }
void to_json(Json& value, Fate fate) { value = fate_names.at(static_cast<int>(fate)); }
void from_json(const Json& value, Outcome& result) {
  result = named<Outcome>(outcome_names, value);
}
void from_json(const Json& value, Fate& result) { result = named<Fate>(fate_names, value); }

// One list of a record's fields gives its writer, its reader and its form.
#define BRIGADE_FORM(field) form[#field] = form_of(record.field, #field);
#define BRIGADE_RECORD(Record, ...)                       \
  NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Record, __VA_ARGS__) \
  Json form_of(const Record& record, std::string_view) {  \
    Json form;                                            \
    NLOHMANN_JSON_PASTE(BRIGADE_FORM, __VA_ARGS__)        \
    return form;                                          \
  }

BRIGADE_RECORD(OpRecord, lane, sequence, operation, count, detail, bucket, step, queued, started,
               ended, outcome)
BRIGADE_RECORD(OpLogState, id, key, group, carrier, ranks, pair, closed, queued, started, head,
               waited, error, failed)
BRIGADE_RECORD(RoundState, step, open, bucket, lacking, lacking_count)
BRIGADE_RECORD(Sighting, rank, pid, fate)
BRIGADE_RECORD(RankState, rank, host, pid, fate, time, last_words, inquiry, circles, peers, lanes,
               rounds, sightings)
BRIGADE_RECORD(Stacks, stacks, occasion, time)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Standstill, id, state, ended)
// NOLINTEND(misc-use-internal-linkage)

Time wall_time() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

Runs runs_of(std::span<const int> ranks) {
  Runs runs;
  for (const int rank : ranks) {
    if (!runs.empty()) {
      auto& [first, count, stride] = runs.back();
      if (count == 1) stride = rank - first;
      if (rank == first + count * stride) {
        ++count;
        continue;
      }
    }
    runs.push_back({rank, 1, 1});
  }
  return runs;
}

std::string encode_runs(std::span<const int> ranks) {
  std::string text;
  for (const auto& [first, count, stride] : runs_of(ranks))
    text += cat(first, " ", count, " ", stride, " ");
  return text;
}

std::vector<int> decode_runs(const std::string& text) {
  std::istringstream numbers(text);
  Runs runs;
  for (std::array<int, 3> run{}; numbers >> run[0] >> run[1] >> run[2];) runs.push_back(run);
  return ranks_in(runs);
}

std::vector<int> ranks_in(const Runs& runs) {
  std::vector<int> ranks;
  for (const auto& [first, count, stride] : runs) {
    for (int i = 0; i < count; ++i) ranks.push_back(first + i * stride);
  }
  return ranks;
}

std::string describe_call(std::string_view operation, std::uint64_t sequence, std::uint64_t count,
                          std::string_view detail) {
  auto text = cat(operation, " #", sequence);
  if (count == 0 && detail.empty()) return text;
  return cat(text, " (", count, detail.empty() ? " bytes" : " x ", detail, ")");
}

const OpLogState* RankState::op_log(const std::string& key) const {
  const auto found = std::ranges::find(lanes, key, &OpLogState::key);
  return found == lanes.end() ? nullptr : &*found;
}

template <class Record>
std::string encode(const Record& record) {
  return line_of(record);
}
template std::string encode(const RankState&);
template std::string encode(const Standstill&);

template <class Record>
Record decode(std::string_view line) {
  try {
    return Json::parse(line).get<Record>();
  } catch (const Json::exception& error) {
    throw UsageError(error.what());
  }
}
template RankState decode(std::string_view);
template Standstill decode(std::string_view);

// What matters most comes first, in case the file is cut short.
std::string encode_dump(const RankState& state, std::span<const Stacks> stacks,
                        std::span<const OpRecord> tasks) {
  std::string text;
  const auto add = [&](const Json& value) { (text += line_of(value)) += '\n'; };
  add({{"format", dump_format}, {"version", dump_version}, {"rank", state.rank}});
  add({{"state", state}});
  for (const Stacks& moment : stacks) add(moment);
  for (const OpRecord& task : tasks) add(task);
  add({{"end", true}});
  return text;
}

std::string dump_schema() {
  return line_of({{"format", dump_format},
                  {"version", dump_version},
                  {"state", form_of(RankState{}, "")},
                  {"stacks", form_of(Stacks{}, "")},
                  {"task", form_of(OpRecord{}, "")}});
}

}  // namespace brigade::trace
