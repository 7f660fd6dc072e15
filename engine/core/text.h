// The pieces that messages are made of.
#pragma once

#include <chrono>
#include <span>
#include <sstream>
#include <string>
#include <vector>

namespace brigade {

template <class... Parts>
std::string cat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

// "rank 3", or "ranks 0-2, 5".
std::string describe_ranks(std::span<const int> ranks);
// "25 MiB".
std::string describe_bytes(std::size_t bytes);
// "1.5 s".
std::string describe_seconds(std::chrono::duration<double> time);
// What the system calls this errno value.
std::string describe_errno(int error);

// Any strings as one string, and back.
std::string join_fields(std::span<const std::string> fields);
std::vector<std::string> split_fields(std::string_view joined);

}  // namespace brigade
