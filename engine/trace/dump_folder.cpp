#include "trace/dump_folder.h"

#include <algorithm>
#include <ctime>
#include <fstream>
#include <iomanip>
#include <map>
#include <string_view>
#include <vector>

#include "core/system.h"
#include "core/text.h"

namespace brigade::trace {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t attempts_kept = 10;
constexpr std::string_view attempt_prefix = "attempt-";
// Each 0 stands for a digit.
constexpr std::string_view time_pattern = "00000000-000000.000-";

bool is_attempt(std::string_view name) {
  return name.starts_with(attempt_prefix) &&
         std::ranges::equal(name.substr(attempt_prefix.size(), time_pattern.size()), time_pattern,
                            [](char found, char meant) {
                              return meant == '0' ? found >= '0' && found <= '9' : found == meant;
                            });
}

bool begins_with(const fs::path& path, std::string_view text) {
  std::string start(text.size(), '\0');
  std::ifstream(path).read(start.data(), static_cast<std::streamsize>(start.size()));
  return start == text;
}

// A copy under another name is the user's.
bool is_ours(const fs::path& path) {
  const std::string name = path.filename();
  if (name == "timeline.json") return begins_with(path, R"({"displayTimeUnit": "ms", "traceEv)");
  constexpr std::string_view first = "rank-";
  constexpr std::string_view last = ".jsonl";
  if (!name.starts_with(first) || !name.ends_with(last)) return false;
  const auto rank = name.substr(first.size(), name.size() - first.size() - last.size());
  return begins_with(path, cat(R"({"format":"brigade-trace","rank":)", rank, ","));
}

// Links are left out. So is whatever another rank removes meanwhile.
std::vector<fs::path> list(const fs::path& folder, fs::file_type type) {
  std::vector<fs::path> paths;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    if (std::error_code gone; entry->symlink_status(gone).type() == type) paths.push_back(*entry);
  }
  return paths;
}

}  // namespace

std::string new_attempt() {
  using namespace std::chrono;
  const auto now = duration_cast<milliseconds>(system_clock::now().time_since_epoch()).count();
  const std::time_t seconds = now / 1000;
  std::tm utc{};
  gmtime_r(&seconds, &utc);
  return cat(std::put_time(&utc, "%Y%m%d-%H%M%S."), std::setfill('0'), std::setw(3), now % 1000,
             "-", random_token());
}

fs::path folder_of_attempt(const fs::path& folder, const std::string& attempt) {
  return folder / cat(attempt_prefix, attempt);
}

void remove_old_attempts(const fs::path& folder, fs::file_time_type spared_from) {
  std::map<fs::path, std::vector<fs::path>> attempts;
  for (const fs::path& attempt : list(folder, fs::file_type::directory)) {
    if (!is_attempt(attempt.filename().native())) continue;
    for (const fs::path& file : list(attempt, fs::file_type::regular)) {
      if (is_ours(file)) attempts[attempt].push_back(file);
    }
  }
  std::error_code error;
  for (; attempts.size() > attempts_kept; attempts.erase(attempts.begin())) {
    const auto& [attempt, files] = *attempts.begin();
    const auto is_recent = [&](const fs::path& file) {
      return file.extension() == ".jsonl" && fs::last_write_time(file, error) > spared_from;
    };
    if (std::ranges::any_of(files, is_recent)) continue;
    for (const fs::path& file : files) fs::remove(file, error);
    fs::remove(attempt, error);  // only if it is empty
  }
}

}  // namespace brigade::trace
