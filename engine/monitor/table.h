// The tables of a monitor's folder, and how to read one that a spreadsheet may have saved again.
#pragma once

#include <cstdint>
#include <filesystem>
#include <istream>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace brigade::monitor {

inline constexpr std::uint64_t step_limit = 1'000'000'000'000'000'000;

struct Table {
  std::string stem;  // of the file's name
  std::string header;
  std::string required;  // a file that lacks any of these columns is someone else's
};

const std::vector<Table>& all_tables();
const Table& table_named(std::string_view stem);

// The text as a CSV cell: quoted if need be, and never a formula to a spreadsheet.
std::string text_cell(std::string_view text);

// The files that hold the table's rows: STEM.csv, STEM-1.csv and so on, and STEM.brigade.csv.
std::vector<std::filesystem::path> parts_of(const std::filesystem::path& folder,
                                            const Table& table);

// A file with the monitor's exact header is read row by row, since it may be larger than memory.
// Any other file is decoded whole, and may have title lines, another separator and other columns.
class TableReader {
 public:
  TableReader(const std::filesystem::path& path, const Table& table);

  bool is_table() const { return !columns_.empty(); }
  bool is_decoded() const { return decoded_; }
  // The header, and the lines before it.
  const std::string& head() const { return head_; }

  // Reads the next row, with its line break, unless the file ends first. A quoted cell may hold
  // more line breaks.
  bool next(std::string& row);
  std::string cell(std::string_view row, std::string_view column) const;
  // 0 if the row has no step.
  std::uint64_t step_of(std::string_view row) const;
  // False if a kill has cut the row short.
  bool is_whole(std::string_view row) const;

 private:
  std::unique_ptr<std::istream> text_;
  bool decoded_ = false;
  char separator_ = ',';
  std::string head_;
  std::vector<std::string> columns_;
};

}  // namespace brigade::monitor
