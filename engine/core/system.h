// Small services of the operating system.
#pragma once

#include <string>

namespace brigade {

std::string host_name();
// Differs between machines that have one name.
std::string boot_id();

// 64 random bits, in hexadecimal.
std::string random_token();

// Replaces the file in one step, so that several ranks may write the same one and a reader never
// finds half of it. Throws a UsageError.
void write_file(const std::string& path, const std::string& text);

}  // namespace brigade
