// The pieces that messages are made of.
#pragma once

#include <chrono>
#include <cstdint>
#include <span>
#include <sstream>
#include <string>
#include <string_view>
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

// The text as one word of a shell command, quoted if need be.
std::string shell_word(const std::string& text);

// FNV-1a, which unlike std::hash is the same in every build.
std::uint64_t digest(std::string_view text);

// Packs any strings into one string, and unpacks them.
std::string join_fields(std::span<const std::string> fields);
std::vector<std::string> split_fields(std::string_view joined);

}  // namespace brigade
