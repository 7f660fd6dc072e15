// CSV as people and spreadsheets write it.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace brigade::bench {

struct Row {
  std::size_t line = 0;
  std::vector<std::string> cells;  // trimmed, and without empty ones at the end
};

struct Sheet {
  char separator = ',';
  std::vector<Row> rows;  // none of them empty
};

// Takes UTF-8 or UTF-16, any line ending, and commas, semicolons, tabs or bars between cells. A
// separator within quotes or brackets belongs to its cell.
Sheet read_sheet(std::string bytes);

std::string lower_case(std::string_view text);

}  // namespace brigade::bench
