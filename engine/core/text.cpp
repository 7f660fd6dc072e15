#include "core/text.h"

#include <brigade/error.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <iomanip>
#include <system_error>

namespace brigade {

std::string describe_ranks(std::span<const int> ranks) {
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (std::size_t first = 0; first < ranks.size();) {
    std::size_t last = first;
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    text += cat(first == 0 ? "" : ", ", ranks[first]);
    if (last > first) text += cat("-", ranks[last]);
    first = last + 1;
  }
  return text;
}

std::string describe_bytes(std::size_t bytes) {
  constexpr std::array units{"B", "KiB", "MiB", "GiB", "TiB"};
  auto amount = static_cast<double>(bytes);
  std::size_t unit = 0;
  for (; amount >= 1024 && unit + 1 < units.size(); ++unit) amount /= 1024;
  return cat(std::setprecision(4), amount, " ", units[unit]);
}

std::string describe_seconds(std::chrono::duration<double> time) { return cat(time.count(), " s"); }

std::string describe_errno(int error) { return std::generic_category().message(error); }

std::string shell_word(const std::string& text) {
  const auto plain = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '/' || c == '.' || c == '-' || c == '_';
  };
  if (!text.empty() && std::ranges::all_of(text, plain)) return text;
  std::string word = "'";
  for (const char c : text) word += c == '\'' ? "'\\''" : std::string(1, c);
  return word + "'";
}

std::uint64_t digest(std::string_view text) {
  std::uint64_t hash = 0xcbf29ce484222325;
  for (const char c : text) hash = (hash ^ static_cast<unsigned char>(c)) * 0x100000001b3;
  return hash;
}

std::string join_fields(std::span<const std::string> fields) {
  std::string joined;
  for (const auto& field : fields) joined += std::to_string(field.size()) + ':' + field;
  return joined;
}

std::vector<std::string> split_fields(std::string_view joined) {
  std::vector<std::string> fields;
  while (!joined.empty()) {
    std::size_t size = 0;
    const auto [colon, error] = std::from_chars(joined.begin(), joined.end(), size);
    const auto start = static_cast<std::size_t>(colon - joined.begin()) + 1;
    if (error != std::errc{} || start > joined.size() || size > joined.size() - start) {
      throw Error("a message from a peer is malformed. Do all ranks run the same brigade?");
    }
    fields.emplace_back(joined.substr(start, size));
    joined.remove_prefix(start + size);
  }
  return fields;
}

}  // namespace brigade
