// The run that a monitor finds in its folder: how far it had come, and how it makes way for a new
// run without losing a row. The caller holds the folder's lock for whatever moves files.
#pragma once

#include <optional>

#include "monitor/table.h"

namespace brigade::monitor {

inline constexpr std::uint64_t format_version = 3;

struct StoredRun {
  std::uint64_t version = 1;
  std::uint64_t step = 0;
  std::uint64_t optimizer_steps = 0;  // format 2 has it, for a list of optimizers
  std::optional<std::string> text{};  // of the monitor's own run.json
  bool has_checksums = false;
};
// What run.json says. Throws a UsageError if the format is a newer one.
StoredRun read_run(const std::filesystem::path& folder);

// Whether any table has a row.
bool has_rows(const std::filesystem::path& folder);
// Moves the whole run, with its `run_file`, into a new subfolder, and returns that subfolder.
std::filesystem::path set_aside(const std::filesystem::path& folder,
                                const std::filesystem::path& run_file);

// Moves the rows after `last_step` out of one file of a table, and also a row that a kill has cut
// short. They go into the subfolder `aside`, which is chosen and made if the path is still empty.
// Returns whether the file is in the monitor's own layout, so that rows can be appended to it.
bool trim(const std::filesystem::path& part, const Table& table, std::uint64_t last_step,
          std::filesystem::path& aside);

}  // namespace brigade::monitor
