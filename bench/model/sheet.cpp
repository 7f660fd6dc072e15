#include "sheet.h"

#include <algorithm>
#include <cctype>

namespace brigade::bench {
namespace {

std::string from_utf16(std::string_view bytes, bool big_endian) {
  std::string text;
  for (std::size_t i = 0; i + 1 < bytes.size(); i += 2) {
    const unsigned unit = static_cast<unsigned char>(bytes[i + (big_endian ? 0 : 1)]) << 8U |
                          static_cast<unsigned char>(bytes[i + (big_endian ? 1 : 0)]);
    const auto put = [&](unsigned byte) { text += static_cast<char>(byte); };
    if (unit >= 0x800) put(0xe0 | unit >> 12);
    if (unit >= 0x80) put(unit >= 0x800 ? 0x80 | (unit >> 6 & 0x3f) : 0xc0 | unit >> 6);
    put(unit >= 0x80 ? 0x80 | (unit & 0x3f) : unit);
  }
  return text;
}

std::string replaced(std::string_view text, std::string_view from, std::string_view to) {
  std::string result;
  for (auto at = text.find(from); at != std::string_view::npos; at = text.find(from)) {
    (result += text.substr(0, at)) += to;
    text.remove_prefix(at + from.size());
  }
  return result += text;
}

std::string plain_text(std::string text) {
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) {
    text = from_utf16(text, text[0] == '\xfe');
  }
  text = replaced(replaced(text, "\r\n", "\n"), "\r", "\n");
  for (const char* space : {"\u00a0", "\u202f"}) text = replaced(text, space, " ");
  return replaced(replaced(text, "\ufeff", ""), "\u00d7", "x") + '\n';
}

std::string trimmed(const std::string& cell) {
  const auto first = cell.find_first_not_of(" \t\x1a");
  if (first == std::string::npos) return {};
  return cell.substr(first, cell.find_last_not_of(" \t\x1a") - first + 1);
}

std::vector<std::string> split(std::string_view line, char separator) {
  std::vector<std::string> cells(1);
  bool quoted = false;
  int depth = 0;
  for (std::size_t i = 0; i < line.size(); ++i) {
    const char c = line[i];
    if (c == '"' && quoted && line.substr(i).starts_with("\"\"")) {
      cells.back() += line[i++];
    } else if (c == '"' && (quoted || trimmed(cells.back()).empty())) {
      quoted = !quoted;
    } else if (c == separator && !quoted && depth <= 0) {
      cells.emplace_back();
    } else {
      if (!quoted) depth += (c == '[' || c == '(' ? 1 : 0) - (c == ']' || c == ')' ? 1 : 0);
      cells.back() += c;
    }
  }
  std::ranges::transform(cells, cells.begin(), trimmed);
  while (!cells.empty() && cells.back().empty()) cells.pop_back();
  return cells;
}

}  // namespace

// The separator is the one that divides the most lines. A comma loses a tie, since it may also
// stand in a number or a shape.
Sheet read_sheet(std::string bytes) {
  const std::string text = plain_text(std::move(bytes));
  Sheet best;
  std::ptrdiff_t most = -1;
  for (const char separator : {'\t', ';', '|', ','}) {
    Sheet sheet{separator, {}};
    std::size_t number = 0;
    for (std::size_t begin = 0, end = 0; begin < text.size(); begin = end + 1) {
      end = text.find('\n', begin);
      Row row{++number, split(std::string_view(text).substr(begin, end - begin), separator)};
      if (!row.cells.empty()) sheet.rows.push_back(std::move(row));
    }
    const auto divided =
        std::ranges::count_if(sheet.rows, [](const Row& row) { return row.cells.size() > 1; });
    if (divided <= most) continue;
    most = divided;
    best = std::move(sheet);
  }
  return best;
}

std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return lower;
}

}  // namespace brigade::bench
