#include "core/environment.h"

#include <brigade/error.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cstdlib>
#include <span>
#include <string_view>

#include "core/text.h"

namespace brigade {
namespace {

// In the order of their enums.
constexpr std::array transport_names{"auto", "shm", "mpi", "gloo", "hierarchical"};
constexpr std::array level_names{"debug", "info", "warning", "error", "off"};

constexpr std::array<std::string_view, 7> known_names{
    "BRIGADE_MPI_THREADS", "BRIGADE_TRANSPORT", "BRIGADE_THREADS",  "BRIGADE_TIMEOUT",
    "BRIGADE_LOG",         "BRIGADE_LOG_FILE",  "BRIGADE_TRACE_DIR"};

std::string lower_case(std::string text) {
  for (char& c : text) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return text;
}

template <class Enum>
Enum choose(const char* variable, const std::string& value, std::span<const char* const> names) {
  std::string choices;
  for (std::size_t i = 0; i < names.size(); ++i) {
    if (lower_case(value) == names[i]) return static_cast<Enum>(i);
    choices += cat(i == 0 ? "" : ", ", names[i]);
  }
  throw UsageError(cat(variable, "=", value, " is not valid. Use one of: ", choices, "."));
}

}  // namespace

template <class Number>
Number parse_variable(const char* name, const std::string& value, Number least, Number most,
                      const char* expected) {
  Number parsed{};
  const char* end = value.data() + value.size();
  const auto [stop, error] = std::from_chars(value.data(), end, parsed);
  if (error != std::errc{} || stop != end || !(parsed >= least && parsed <= most)) {
    throw UsageError(
        cat(name, "=", value, " is not valid. Use ", expected, " from ", least, " to ", most, "."));
  }
  return parsed;
}
template std::int64_t parse_variable(const char*, const std::string&, std::int64_t, std::int64_t,
                                     const char*);

std::optional<std::string> environment_variable(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

Environment Environment::read() {
  Environment result;
  if (const auto value = environment_variable("BRIGADE_TRANSPORT")) {
    result.transport = choose<TransportChoice>("BRIGADE_TRANSPORT", *value, transport_names);
  }
  if (const auto value = environment_variable("BRIGADE_THREADS")) {
    result.threads = parse_variable("BRIGADE_THREADS", *value, 0, 256, "a number of threads");
  }
  if (const auto value = environment_variable("BRIGADE_MPI_THREADS")) {
    result.mpi_serialized =
        choose<bool>("BRIGADE_MPI_THREADS", *value, std::array{"multiple", "serialized"});
  }
  if (const auto value = environment_variable("BRIGADE_TIMEOUT")) {
    const std::chrono::duration<double> seconds(
        parse_variable("BRIGADE_TIMEOUT", *value, 0.001, 1e9, "a number of seconds"));
    result.timeout = std::chrono::round<std::chrono::milliseconds>(seconds);
  }
  if (auto value = environment_variable("BRIGADE_LOG")) {
    constexpr std::string_view all = ":all";
    result.log_all_ranks = lower_case(*value).ends_with(all);
    if (result.log_all_ranks) value->resize(value->size() - all.size());
    result.log_level = choose<LogLevel>("BRIGADE_LOG", *value, level_names);
  }
  result.log_file = environment_variable("BRIGADE_LOG_FILE").value_or("");
  if (const auto value = environment_variable("BRIGADE_TRACE_DIR")) {
    result.trace_folder = *value;
    result.trace_at_exit = true;
  }

  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const auto name = text.substr(0, text.find('='));
    if (name.starts_with("BRIGADE_") &&
        std::find(known_names.begin(), known_names.end(), name) == known_names.end()) {
      result.unknown.emplace_back(name);
    }
  }
  return result;
}

const char* name_of(LogLevel level) { return level_names.at(static_cast<std::size_t>(level)); }

const char* name_of(TransportChoice choice) {
  return transport_names.at(static_cast<std::size_t>(choice));
}

}  // namespace brigade
