// A monitor's folder, as C++ programs write it. The format is that of docs/monitor.md, and the
// rules are those of Python's monitor, so that either can take up the other's run: one job writes
// at a time, and nothing of an earlier run is lost.
//
// It is for one thread at a time. The constructor throws a UsageError. After that, a write that
// fails is a warning, once.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include "core/log.h"
#include "core/wait.h"
#include "transport/shm/segment.h"

namespace brigade::monitor {

struct Table {
  const char* stem;  // of the file's name
  std::string_view header;
};

inline constexpr Table stats_table{
    "stats", "step,name,kind,rank,min,max,mean,norm,zero_fraction,nans,infs,shape,dtype\n"};
inline constexpr Table scalars_table{"scalars", "step,name,value\n"};

// Quoted if need be, and never a formula to a spreadsheet.
std::string text_cell(std::string_view text);

class Folder {
 public:
  // Takes the lock, and moves aside what the folder has of steps beyond `steps_taken`.
  Folder(const std::string& path, std::uint64_t steps_taken, Log log);
  ~Folder();

  // Adds all of the rows, which are of that step, or none.
  void append(const Table& table, std::uint64_t step, std::string_view rows);

 private:
  void lock();
  void check_version() const;
  void set_aside() const;
  void supersede() const;
  void rename_if_foreign(const Table& table) const;
  void write_step();
  void warn(const std::exception& error);

  const Log log_;
  std::filesystem::path path_;
  shm::Descriptor lock_;
  std::uint64_t step_;  // the latest
  Clock::time_point step_written_;
  bool warned_ = false;
};

}  // namespace brigade::monitor
