// CSV as people and spreadsheets write it.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace brigade::bench {

struct Row {
  std::size_t line = 0;
  // Each is trimmed, but for what stood within quotes. There are no empty ones at the end.
  std::vector<std::string> cells;
};

struct Sheet {
  char separator = ',';
  std::vector<Row> rows;  // none of them empty
};

// Takes any line ending, and commas, semicolons, tabs or bars between cells. A
// separator within quotes or brackets belongs to its cell, and so does a line break within quotes.
// Throws a UsageError if there are too many rows.
Sheet read_sheet(std::string_view bytes);

// Trimmed, and with ASCII's spaces and x in place of typographic ones.
std::string plain(std::string_view cell);

std::string lower_case(std::string_view text);

}  // namespace brigade::bench
