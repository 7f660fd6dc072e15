#include "monitor/folder.h"

#include <brigade/error.h>
#include <pthread.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <mutex>
#include <nlohmann/json.hpp>
#include <thread>
#include <utility>

#include "core/encoding.h"
#include "monitor/file.h"

namespace brigade::monitor {
namespace {

using namespace std::chrono_literals;
using Json = nlohmann::ordered_json;

constexpr auto time_to_unlock = 3s;  // a job that has just been killed may take a moment to end
constexpr const char* lock_file = ".lock";  // it names the writer until that has ended well

// One mutex guards all Folders of the process, since a Folder may take over from another.
auto* mutex = new std::recursive_mutex;

std::string cause_of(const std::exception& error) {
  const auto* refusal = dynamic_cast<const fs::filesystem_error*>(&error);
  if (refusal == nullptr) return error.what();
  return cat("cannot write to ", refusal->path1().string(), ": ", refusal->code().message(), ".");
}

// Empty if the lock's file names no process.
std::string holder_of(const fs::path& folder) {
  const std::string text = start_of(folder / lock_file);
  return text.starts_with("process ") ? as_utf8(text.substr(0, text.find('\n'))) : "";
}

template <class Visit>
void for_each_row(const fs::path& folder, const char* stem, const Visit& visit) {
  for (const fs::path& part : parts_of(folder, table_named(stem))) {
    TableReader reader(part, table_named(stem));
    for (std::string row; reader.next(row);) visit(reader, row);
  }
}

}  // namespace

// A forked child drops the lock, or a loader's worker could hold it after its rank has died.
std::set<Folder*>& Folder::all() {
  static auto* const folders = [] {
    pthread_atfork(nullptr, nullptr, [] {
      mutex = new std::recursive_mutex;  // a thread of the parent may have held the old one
      for (Folder* folder : all()) folder->lock_.reset();
    });
    return new std::set<Folder*>;
  }();
  return *folders;
}

Folder::Folder(const std::string& path)
    : listener_([this](const trace::Trouble& trouble) { add_trouble(trouble); }) {
  const std::scoped_lock guard(*mutex);
  try {
    path_ = fs::absolute(path);
    for (Folder* earlier : all()) {  // as when a notebook's cell is run again
      std::error_code missing;
      if (earlier->phase_ == Phase::closed || !fs::equivalent(earlier->path_, path_, missing))
        continue;
      earlier->close();
      earlier->phase_ = Phase::taken_over;
    }
    lock(time_to_unlock);
  } catch (const fs::filesystem_error& error) {
    const int cause = error.code().value();
    if (cause != ENOSPC && cause != EDQUOT && cause != EFBIG) throw UsageError(cause_of(error));
  }
  stored_ = read_run(path_);
  // run.json may be a second behind the tables, or missing.
  stored_.has_checksums = !parts_of(path_, table_named("checksums")).empty();
  for_each_row(path_, stored_.has_checksums ? "checksums" : "stats", [&](auto& reader, auto& row) {
    stored_.step = std::max(stored_.step, reader.step_of(row));
  });
  step_ = stored_.step;
  phase_ = Phase::opened;
  all().insert(this);
}

Folder::~Folder() {
  const std::scoped_lock guard(*mutex);
  close();
  all().erase(this);
}

std::set<std::uint64_t> Folder::steps_with(const std::string& column,
                                           const std::set<std::string>& checksums) const {
  std::set<std::uint64_t> steps;
  for_each_row(path_, "checksums", [&](const TableReader& reader, const std::string& row) {
    std::istringstream cell(reader.cell(row, column));
    const std::set<std::string> its(std::istream_iterator<std::string>(cell), {});
    if (!its.empty() && std::ranges::includes(checksums, its)) steps.insert(reader.step_of(row));
  });
  return steps;
}

void Folder::begin(std::uint64_t steps_taken) {
  const std::scoped_lock guard(*mutex);
  step_ = steps_taken_ = steps_taken;
  if (phase_ == Phase::opened) phase_ = Phase::making_way;
  attempt([&] { write_run(); });
}

void Folder::reach(std::uint64_t step) {
  const std::scoped_lock guard(*mutex);
  step_ = std::max(step_, step);
  if (Clock::now() - run_written_ > 1s) flush();
}

void Folder::append(std::string_view stem, std::string_view rows) {
  const Table& table = table_named(stem);
  attempt([&] { add_rows(table, rows); });
}

void Folder::append_events(const std::string& name, std::string_view header,
                           std::string_view events) {
  attempt([&] {
    if (!is_open(name)) files_[name] = std::make_unique<File>(path_ / name);
    files_[name]->append(header, events);
  });
}

void Folder::add_trouble(const trace::Trouble& trouble) {
  const std::scoped_lock guard(*mutex);
  // A diagnosis comes again with each longer wait, and for each channel that it breaks.
  const std::string start = cat(std::to_string(step_), ",", trouble.kind, ",,");
  const std::string ranks = text_cell(Json(trouble.ranks).dump());
  if (phase_ >= Phase::taken_over || !reported_.insert(start + ranks).second) return;
  const std::string message = text_cell(as_utf8(trouble.text.substr(0, 20'000)));
  append("alerts", cat(start, ranks, ",", message, "\n"));
  append("stats", "");  // which the report needs
  flush();
}

void Folder::flush() {
  const std::scoped_lock guard(*mutex);
  if (phase_ == Phase::begun) attempt([&] { write_run(); });
}

void Folder::finish() {
  const std::scoped_lock guard(*mutex);
  if (!lock_) return;
  flush();
  if (lock_ && lock_->is_unchanged() && !holder_of(path_).empty()) lock_->cut(0);
}

void Folder::close() {
  const std::scoped_lock guard(*mutex);
  finish();
  files_.clear();
  lock_.reset();
  phase_ = Phase::closed;
}

std::vector<std::string> Folder::take_warnings() {
  const std::scoped_lock guard(*mutex);
  return std::exchange(warnings_, {});
}

void Folder::attempt(const std::function<void()>& write) {
  const std::scoped_lock guard(*mutex);
  try {
    if (phase_ == Phase::taken_over) {
      throw UsageError(cat("a later monitor of this process has taken the folder over. Close the ",
                           "earlier one of ", path_.string(), ", or leave --monitor out."));
    }
    if (phase_ == Phase::making_way && Clock::now() >= next_try_) make_way();
    if (phase_ == Phase::opened || phase_ == Phase::begun) write();
  } catch (const std::exception& error) {
    if (!reported_.insert("failure").second) return;
    warnings_.push_back(cause_of(error) + " Training goes on, and this monitor's records are " +
                        "lost for as long as this lasts. This is said once.");
  }
}

// Takes the lock, unless this Folder holds it already. The folder may have been deleted since.
void Folder::lock(Clock::duration patience) {
  if (lock_ && lock_->is_unchanged()) return;
  lock_.reset();
  if (fs::is_regular_file(path_)) {
    throw UsageError(cat("cannot write to ", path_.string(), ": it is a file."));
  }
  fs::create_directories(path_);
  const fs::path path = path_ / lock_file;
  auto file = std::make_unique<File>(path);
  const auto deadline = Clock::now() + patience;
  while (flock(file->descriptor(), LOCK_EX | LOCK_NB) != 0) {
    if (errno == ENOSYS || errno == ENOLCK || errno == EOPNOTSUPP) {
      warnings_.push_back(path_.string() + " has no file locks to keep a second job out.");
      break;
    }
    if (errno != EWOULDBLOCK) fail_on(path);
    if (Clock::now() >= deadline) {
      throw UsageError(cat("another job (", holder_of(path_), ") is writing to ", path_.string(),
                           ". Give each job its own out."));
    }
    std::this_thread::sleep_for(100ms);
  }
  lock_ = std::move(file);
  if ((fs::is_empty(path) || !holder_of(path_).empty()) && lock_->cut(0) == 0) {
    lock_->append("", cat("process ", getpid(), " on ", host_name(), "\n"));
  }
}

// If the file is not open and as it was left, this makes sure of the lock.
bool Folder::is_open(const std::string& name) {
  if (lock_ && files_.contains(name) && files_[name]->is_unchanged()) return true;
  files_.erase(name);
  lock();
  return false;
}

// Until this succeeds no row is written, or two runs would be mixed.
void Folder::make_way() {
  const auto start = Clock::now();
  try {
    lock();
    if (steps_taken_ == 0 && has_rows(path_)) {
      const fs::path previous = set_aside(path_, path_of(nullptr));
      warnings_.push_back(cat("this run starts at step 1, so the one that was in ", path_.string(),
                              " is now in ", previous.string(), "."));
    }
    fs::path aside;
    for (const Table& table : all_tables()) prepare(table, steps_taken_, aside);
    if (!aside.empty()) {
      warnings_.push_back(cat("this run goes on after step ", steps_taken_,
                              ", so the rows of later steps are now in ", aside.string(), "."));
    }
  } catch (const std::exception&) {
    next_try_ = Clock::now() + 10 * (Clock::now() - start - 10ms);  // a try reads every row
    throw;
  }
  phase_ = Phase::begun;
  add_rows(table_named("stats"), "");
}

// Opens the table for appending, if it has a file. Its files are first trimmed to `last_step`.
void Folder::prepare(const Table& table, std::uint64_t last_step, fs::path& aside) {
  files_.erase(table.stem);
  const fs::path current = path_of(&table);
  for (const fs::path& part : parts_of(path_, table)) {
    const bool appendable = trim(part, table, last_step, aside);
    if (part != current) continue;
    if (appendable) {
      files_[table.stem] = std::make_unique<File>(part);
      continue;
    }
    const fs::path renamed = unused_path(path_ / table.stem, ".csv");
    fs::rename(part, renamed);
    warnings_.push_back(cat(part.string(), " was saved in another layout, so it is now ",
                            renamed.filename().string(), "."));
  }
}

void Folder::add_rows(const Table& table, std::string_view rows) {
  if (!is_open(table.stem)) {
    fs::path aside;
    prepare(table, step_limit, aside);
    if (!files_.contains(table.stem)) files_[table.stem] = std::make_unique<File>(path_of(&table));
  }
  files_[table.stem]->append(table.header + "\n", rows);
}

void Folder::write_run() {
  run_written_ = Clock::now();
  lock();
  std::string text = Json{{"version", format_version}, {"step", step_}}.dump() + "\n";
  write_file(path_of(nullptr), text);
  stored_.text = std::move(text);
}

// The path of a table, or with null of run.json. Once someone else's file has had the usual name,
// the monitor uses STEM.brigade.csv or run.brigade.json.
fs::path Folder::path_of(const Table* table) {
  const auto is_own = [&](const fs::path& path) {
    return table ? TableReader(path, *table).is_table() : start_of(path) == stored_.text;
  };
  fs::path usual = path_ / (table ? table->stem + ".csv" : "run.json");
  fs::path other = fs::path(usual).replace_extension(".brigade" + usual.extension().string());
  if (is_own(other)) return other;
  if (!is_there(usual) || is_own(usual)) return usual;
  if (is_there(other)) fail_on(other, EEXIST);
  if (reported_.insert(usual).second) {
    warnings_.push_back(cat(usual.string(), " is not a monitor's, so it stays as it is. This ",
                            "monitor uses the name ", other.filename().string(), "."));
  }
  return other;
}

}  // namespace brigade::monitor
