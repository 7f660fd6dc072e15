// The one writer of a monitor's folder, for Python and C++. docs/reference/records.md has the
// format. One job writes at a time, nothing of an earlier run is lost, and a file that is someone
// else's is left alone. Rows go to the kernel at once, so no death of the process loses any.
//
// Any thread may call a Folder. The constructor throws a UsageError if the folder cannot be used,
// though not for a full disk. After that, only the first write that fails gives a warning.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "core/wait.h"
#include "monitor/stored_run.h"
#include "trace/trouble.h"

namespace brigade::monitor {

class File;

class Folder {
 public:
  // Takes the lock, if need be from an earlier Folder of this process.
  explicit Folder(const std::string& path);
  ~Folder();

  // How far the run that was in the folder had come.
  const StoredRun& stored() const { return stored_; }
  // The steps at which that column of checksums.csv has only checksums that are among these.
  std::set<std::uint64_t> steps_with(const std::string& column,
                                     const std::set<std::string>& checksums) const;

  // Comes before any row. Moves later steps into a subfolder, or with 0 the whole run.
  void begin(std::uint64_t steps_taken);
  // The run has come to this step. run.json follows within about a second.
  void reach(std::uint64_t step);
  // Both add all of the bytes, or none. `stem` names a table, and `name` a file of TensorBoard's
  // events, which gets the `header` if it is new.
  void append(std::string_view stem, std::string_view rows);
  void append_events(const std::string& name, std::string_view header, std::string_view events);
  // Adds an alert of what has stopped the job, at the last step that the job reached.
  void add_trouble(const trace::Trouble& trouble);
  void flush();   // brings run.json up to date
  void finish();  // also marks that the process was not killed
  void close();

  // The caller logs the warnings, since Python's log cannot be written from every thread.
  std::vector<std::string> take_warnings();

 private:
  static std::set<Folder*>& all();

  void attempt(const std::function<void()>& write);
  void lock(Clock::duration patience = {});
  bool is_open(const std::string& name);
  void make_way();
  void prepare(const Table& table, std::uint64_t last_step, std::filesystem::path& aside);
  void add_rows(const Table& table, std::string_view rows);
  void write_run();
  std::filesystem::path path_of(const Table* table);

  enum class Phase : std::uint8_t { opened, making_way, begun, taken_over, closed };

  std::filesystem::path path_;
  StoredRun stored_;
  Phase phase_ = Phase::closed;
  std::uint64_t steps_taken_ = 0;
  std::uint64_t step_ = 0;      // the latest
  Clock::time_point next_try_;  // when make_way() may be tried again
  Clock::time_point run_written_;
  std::map<std::string, std::unique_ptr<File>> files_;
  std::unique_ptr<File> lock_;
  std::set<std::string> reported_;  // keys of the warnings and alerts that are given only once
  std::vector<std::string> warnings_;
  const trace::TroubleListener listener_;
};

}  // namespace brigade::monitor
