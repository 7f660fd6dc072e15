// Where dumps go. Each attempt at a job has a folder of its own, and the last ten are kept.
#pragma once

#include <chrono>
#include <filesystem>
#include <string>

namespace brigade::trace {

// A name for an attempt that starts now, such as "20270102-184512.345-9f3a61c2d07be415". Names sort
// by their time, which is UTC.
std::string new_attempt();

std::filesystem::path folder_of_attempt(const std::filesystem::path& folder,
                                        const std::string& attempt);

// Removes the dumps and the timelines of all but the last ten attempts, and nothing else. Attempts
// that were written to after `spared_from` stay too: they belong to this job's other groups, or of
// jobs that run beside it. What cannot be removed is left.
void remove_old_attempts(const std::filesystem::path& folder,
                         std::filesystem::file_time_type spared_from);

}  // namespace brigade::trace
