#include "monitor/folder.h"

#include <brigade/error.h>
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <fstream>
#include <thread>
#include <utility>

#include "core/system.h"

namespace brigade::monitor {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

constexpr std::uint64_t format_version = 2;
constexpr const char* run_file = "run.json";
// Python's monitor writes them all.
constexpr std::array stems{"stats", "scalars", "histograms", "alerts", "timings"};
constexpr auto time_to_unlock = 3s;  // a job that has just been killed may take a moment to end

[[noreturn]] void fail_on(const fs::path& path, int cause = errno) {
  throw fs::filesystem_error("", path, {cause, std::generic_category()});
}

std::string cause_of(const std::exception& error) {
  const auto* refusal = dynamic_cast<const fs::filesystem_error*>(&error);
  if (refusal == nullptr) return error.what();
  return cat("cannot write to ", refusal->path1().string(), ": ", refusal->code().message(), ".");
}

std::string table_name(const char* stem) { return std::string(stem) + ".csv"; }

// The number that the text begins with, or 0.
std::uint64_t leading_number(std::string_view text) {
  std::uint64_t number = 0;
  std::from_chars(text.data(), text.data() + text.size(), number);
  return number;
}

// Of a table that was renamed, as stats-2.csv was. Otherwise 0.
std::uint64_t part_number(std::string_view name, const char* stem) {
  const std::string start = std::string(stem) + "-";
  const auto number = name.starts_with(start) ? leading_number(name.substr(start.size())) : 0;
  return name == start + std::to_string(number) + ".csv" ? number : 0;
}

std::string start_of(const fs::path& path, std::size_t bytes) {
  std::string text(bytes, '\0');
  text.resize(std::ifstream(path).read(text.data(), std::ssize(text)).gcount());
  return text;
}

// With its line break, unless the file ends first. A quoted cell may hold more of them.
bool read_row(std::istream& file, std::string& row) {
  row.clear();
  bool quoted = false;
  for (std::string line; (row.empty() || quoted) && std::getline(file, line);) {
    quoted = quoted != (std::ranges::count(line, '"') % 2 == 1);
    row.append(line).append(file.eof() ? "" : "\n");
  }
  return !row.empty();
}

bool is_whole(const std::string& row) {
  return row.ends_with('\n') && std::ranges::count(row, '"') % 2 == 0;
}

std::ifstream open_table(const fs::path& path) {
  std::ifstream file(path);
  if (!file) fail_on(path);
  return file;
}

bool has_rows(const fs::path& path) {
  auto file = open_table(path);
  std::string header;
  return read_row(file, header) && (file.peek() != EOF || !header.starts_with("step,"));
}

shm::Descriptor open_to_append(const fs::path& path) {
  shm::Descriptor file(open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
  if (file.get() < 0) fail_on(path);
  return file;
}

// Adds all of the text, or none. The header goes first if the file is empty.
void append_to(const fs::path& path, std::string_view header, std::string_view text) {
  const shm::Descriptor file = open_to_append(path);
  const off_t size = lseek(file.get(), 0, SEEK_END);
  const std::string all = std::string(size > 0 ? "" : header).append(text);
  if (size + all.size() > file_size_limit()) fail_on(path, EFBIG);  // and not by SIGXFSZ
  for (std::string_view rest = all; !rest.empty();) {
    const ssize_t written = write(file.get(), rest.data(), rest.size());
    if (written >= 0) {
      rest.remove_prefix(written);
    } else if (const int cause = errno; cause != EINTR) {
      [[maybe_unused]] const int cut = ftruncate(file.get(), size);
      fail_on(path, cause);
    }
  }
}

// Returns once it is on the disk.
void save(std::ofstream& file, const fs::path& path) {
  if (!file.flush() || fsync(open_to_append(path).get()) != 0) fail_on(path);
}

fs::path new_folder(const fs::path& parent, const std::string& stem) {
  for (int number = 1;; ++number) {
    fs::path path = parent / (stem + "-" + std::to_string(number));
    if (!fs::exists(fs::symlink_status(path)) && fs::create_directory(path)) return path;
  }
}

}  // namespace

std::string text_cell(std::string_view text) {
  const auto first_is = [&](const char* skipped, std::string_view marks) {
    const std::size_t at = text.find_first_not_of(skipped);
    return at != text.npos && marks.find(text[at]) != marks.npos;
  };
  const bool formula = first_is("' \t\n\v\f\r\x1c\x1d\x1e\x1f", "-=+@") || first_is("'", "\t\r");
  const char* quote = text.find_first_of("\",;\t\r\n") != text.npos ? "\"" : "";
  std::string cell = std::string(quote) + (formula ? "'" : "");
  for (const char letter : text) cell.append(letter == '"' ? 2 : 1, letter);
  return cell + quote;
}

Folder::Folder(const std::string& path, std::uint64_t steps_taken, Log log)
    : log_(std::move(log)), step_(steps_taken) {
  try {
    path_ = fs::absolute(path);
    fs::create_directories(path_);
    lock();
    check_version();
    if (steps_taken == 0) set_aside();
    for (const Table& table : {stats_table, scalars_table}) rename_if_foreign(table);
    supersede();
    append_to(path_ / table_name(stats_table.stem), stats_table.header, "");
    write_step();
  } catch (const fs::filesystem_error& error) {
    throw UsageError(cause_of(error));
  }
}

Folder::~Folder() {
  try {
    write_step();
  } catch (const std::exception& error) {
    warn(error);
  }
}

void Folder::append(const Table& table, std::uint64_t step, std::string_view rows) {
  step_ = std::max(step_, step);
  try {
    append_to(path_ / table_name(table.stem), table.header, rows);
    if (Clock::now() - step_written_ > 1s) write_step();
  } catch (const std::exception& error) {
    warn(error);
  }
}

void Folder::lock() {
  const fs::path path = path_ / ".lock";
  lock_ = open_to_append(path);
  const auto deadline = Clock::now() + time_to_unlock;
  while (flock(lock_.get(), LOCK_EX | LOCK_NB) != 0) {
    if (errno == ENOSYS || errno == ENOLCK || errno == EOPNOTSUPP) {
      log_.warning(path_.string(), " has no file locks, so nothing keeps a second job out of it.");
      break;
    }
    if (errno != EWOULDBLOCK) fail_on(path);
    if (Clock::now() > deadline) {
      const std::string holder = start_of(path, 200);
      throw UsageError(cat("another monitor (", holder.substr(0, holder.find('\n')),
                           ") is writing to ", path_.string(), ". Give each its own folder."));
    }
    std::this_thread::sleep_for(100ms);
  }
  if (ftruncate(lock_.get(), 0) != 0) fail_on(path);
  append_to(path, "", cat("process ", getpid(), " on ", host_name(), "\n"));
}

// A crash of the host can leave the file damaged, and then it counts as this version's.
void Folder::check_version() const {
  constexpr std::string_view key = "\"version\"";
  const std::string run = start_of(path_ / run_file, 1 << 20);
  const std::size_t at = run.find(key);
  if (at == run.npos) return;
  const std::size_t value =
      std::min(run.find_first_not_of(": \t\r\n", at + key.size()), run.size());
  if (const auto version = leading_number(run.substr(value)); version > format_version) {
    throw UsageError(cat(path_.string(), " is in format ", version, ", and this brigade knows ",
                         "formats up to ", format_version, ". Upgrade brigade."));
  }
}

// Moves a run into a subfolder, unless it has recorded nothing.
void Folder::set_aside() const {
  std::vector<fs::path> run;
  bool recorded = false;
  for (const auto& entry : fs::directory_iterator(path_)) {
    const std::string name = entry.path().filename();
    const auto is_its = [&](const char* stem) {
      return name == table_name(stem) || part_number(name, stem) > 0;
    };
    const bool table = entry.is_regular_file() && std::ranges::any_of(stems, is_its);
    const bool events =
        name.starts_with("events.out.tfevents.") && name.find(".brigade.") != name.npos;
    if (table || events || name == run_file || name == "report.html" ||
        (name.starts_with("superseded-") && entry.is_directory())) {
      run.push_back(entry.path());
    }
    recorded = recorded || (table && has_rows(entry.path()));
  }
  if (!recorded) return;
  const fs::path aside = new_folder(path_, "previous");
  for (const fs::path& path : run) fs::rename(path, aside / path.filename());
  log_.warning("this run starts at step 1, so the one that was in ", path_.string(), " is now in ",
               aside.string(), ".");
}

// Moves the rows of later steps into a subfolder, and with them one that a kill has cut short. A
// table is replaced only once both its parts are on the disk.
void Folder::supersede() const {
  const auto goes = [&](const std::string& row) {
    return leading_number(row) > step_ || !is_whole(row);
  };
  fs::path aside;
  for (const char* stem : stems) {
    const fs::path path = path_ / table_name(stem);
    if (!fs::is_regular_file(path)) continue;
    auto table = open_table(path);
    std::string row;
    while (read_row(table, row) && !goes(row)) {
    }
    if (row.empty()) continue;

    if (aside.empty()) aside = new_folder(path_, "superseded");
    const fs::path draft = path_ / ("." + table_name(stem));
    std::ofstream later(aside / path.filename());
    std::ofstream kept(draft);
    table = open_table(path);
    read_row(table, row);  // the header
    later << row;
    if (is_whole(row)) kept << row;
    while (read_row(table, row)) (goes(row) ? later : kept) << row;
    if (table.bad()) fail_on(path);
    save(later, aside / path.filename());
    save(kept, draft);
    fs::rename(draft, path);
  }
  if (aside.empty()) return;
  log_.warning("this run goes on after step ", step_, ", so what ", path_.string(),
               " had of later steps is now in ", aside.string(), ".");
}

// A spreadsheet may have saved it with other columns or marks. The report reads it as it is.
void Folder::rename_if_foreign(const Table& table) const {
  const fs::path path = path_ / table_name(table.stem);
  if (table.header.starts_with(start_of(path, table.header.size()))) return;
  std::uint64_t last = 0;
  for (const auto& entry : fs::directory_iterator(path_)) {
    last = std::max(last, part_number(entry.path().filename().string(), table.stem));
  }
  const std::string name = std::string(table.stem) + "-" + std::to_string(last + 1) + ".csv";
  fs::rename(path, path_ / name);
  log_.warning(path.string(), " was saved in another layout, so it is now ", name, ".");
}

void Folder::write_step() {
  step_written_ = Clock::now();
  write_file(path_ / run_file,
             cat("{\"version\": ", format_version, ", \"step\": ", std::to_string(step_), "}\n"));
}

void Folder::warn(const std::exception& error) {
  if (std::exchange(warned_, true)) return;
  log_.warning(cause_of(error), " Training goes on, and records are lost for as long as this ",
               "lasts. This is said once.");
}

}  // namespace brigade::monitor
