// Small services of the operating system.
#pragma once

#include <cstddef>
#include <string>

namespace brigade {

std::string host_name();
// The kernel's id for this boot. It tells apart machines that have the same host name.
std::string boot_id();

// 64 random bits, in hexadecimal.
std::string random_token();

// The largest file that this process may write (`ulimit -f`). A write beyond it raises SIGXFSZ, in
// a file of shared memory too.
std::size_t file_size_limit();

// Replaces the file in one step, so that several ranks may write the same file and a reader
// never finds half a file. Throws a UsageError.
void write_file(const std::string& path, const std::string& text);

}  // namespace brigade
