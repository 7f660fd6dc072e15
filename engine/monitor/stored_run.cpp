#include "monitor/stored_run.h"

#include <brigade/error.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/encoding.h"
#include "monitor/file.h"

namespace brigade::monitor {
namespace {

using Json = nlohmann::ordered_json;

// Whether the file belongs to a run, though it is no table.
bool goes_with_tables(const fs::path& path) {
  const std::string name = path.filename();
  if (name == "report.html") return start_of(path).find("brigade report") != name.npos;
  if (name.starts_with("events.out.tfevents.")) return name.find(".brigade.") != name.npos;
  return name.starts_with("superseded-") && fs::is_directory(path) &&
         std::ranges::any_of(all_tables(), [&](auto& t) { return !parts_of(path, t).empty(); });
}

}  // namespace

StoredRun read_run(const fs::path& folder) {
  // Without a table of records, a run.json is the script's own, whatever it says.
  if (parts_of(folder, table_named("stats")).empty()) return {};
  for (const char* name : {"run.brigade.json", "run.json"}) {
    const std::string text = start_of(folder / name);
    const Json run = Json::parse(text, nullptr, false);
    const auto has = [&](const char* key) -> std::size_t {
      return run.contains(key) && run[key].is_number_unsigned() && run[key] < step_limit;
    };
    if (!has("version") || !has("step") || run.size() != 2 + has("optimizer_steps")) continue;
    if (run["version"] > format_version) {
      throw UsageError(cat(folder.string(), " is in format ", run["version"], ", and this brigade ",
                           "knows formats up to ", format_version, ". Upgrade brigade."));
    }
    return {run["version"], run["step"], run.value("optimizer_steps", std::uint64_t{0}), text};
  }
  return {};
}

bool has_rows(const fs::path& folder) {
  for (const Table& table : all_tables()) {
    for (const fs::path& part : parts_of(folder, table)) {
      if (std::string row; TableReader(part, table).next(row)) return true;
    }
  }
  return false;
}

fs::path set_aside(const fs::path& folder, const fs::path& run_file) {
  std::vector<fs::path> run;
  for (const Table& table : all_tables())
    std::ranges::copy(parts_of(folder, table), std::back_inserter(run));
  for (const fs::path& path : fs::directory_iterator(folder)) {
    if (goes_with_tables(path) || path == run_file) run.push_back(path);
  }
  fs::path aside = unused_path(folder / "previous");
  fs::create_directory(aside);
  for (const fs::path& path : run) fs::rename(path, aside / path.filename());
  return aside;
}

bool trim(const fs::path& part, const Table& table, std::uint64_t last_step, fs::path& aside) {
  TableReader reader(part, table);
  bool appendable = !reader.is_decoded();
  // The file keeps its first `end` bytes, and then gets the `rest`.
  std::size_t end = appendable ? reader.head().size() : 0;
  std::string rest = appendable ? "" : reader.head();
  std::optional<File> later;
  try {
    for (std::string row; reader.next(row);) {
      if (reader.step_of(row) > last_step || !(reader.is_decoded() || reader.is_whole(row))) {
        if (aside.empty()) aside = unused_path(part.parent_path() / "superseded");
        if (!later) {
          fs::create_directory(aside);
          later.emplace(aside / part.filename());
        }
        later->append(reader.head(), row);
        continue;
      }
      const bool ascii = std::ranges::all_of(row, [](unsigned char byte) { return byte < 128; });
      appendable = appendable && (ascii || as_utf8(row) == row);
      if (later || reader.is_decoded()) {
        rest += row;
      } else {
        end += row.size();
      }
      if (!row.ends_with('\n')) rest += '\n';
    }
    if (later && fsync(later->descriptor()) != 0) fail_on(aside);
    if (later && reader.is_decoded()) write_file(part, rest);
  } catch (const std::exception&) {
    std::error_code kept;
    if (later) fs::remove(aside / part.filename(), kept);
    fs::remove(aside, kept);
    throw;
  }
  if (!reader.is_decoded() && (later || !rest.empty())) {
    File file(part);
    if (file.cut(end) != 0) fail_on(part);
    file.append("", rest);
  }
  return appendable;
}

}  // namespace brigade::monitor
