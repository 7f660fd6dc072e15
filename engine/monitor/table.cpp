#include "monitor/table.h"

#include <brigade/error.h>

#include <algorithm>
#include <charconv>
#include <fstream>
#include <regex>
#include <utility>

#include "core/encoding.h"
#include "core/text.h"
#include "kernels/moments.h"

namespace brigade::monitor {
namespace {

namespace fs = std::filesystem;

constexpr int most_title_lines = 50;

// The first cells of a row, without their quotes.
std::vector<std::string> cells_of(std::string_view row, char separator, std::size_t most = 1000) {
  std::vector<std::string> cells(1);
  bool quoted = false;
  for (const char letter : row) {
    if (letter == '"') {
      quoted = !quoted;
    } else if (letter == separator && !quoted) {
      if (cells.size() == most) break;
      cells.emplace_back();
    } else if (letter != '\r' && letter != '\n') {
      cells.back() += letter;
    }
  }
  return cells;
}

// " Step ms" becomes "step_ms".
std::string label_of(std::string cell) {
  std::ranges::transform(cell, cell.begin(), [](unsigned char letter) {
    return letter == '-' ? ' ' : static_cast<char>(std::tolower(letter));
  });
  std::string label;
  std::istringstream words(cell);
  for (std::string word; words >> word;) label += (label.empty() ? "" : "_") + word;
  return label;
}

bool has_open_quote(std::string_view row) { return std::ranges::count(row, '"') % 2 == 1; }

}  // namespace

const std::vector<Table>& all_tables() {
  static const auto* const tables = [] {  // never freed, as a monitor may close during exit
    std::string bins = "step,name,kind";
    for (int bin = 0; bin < int{kBins}; ++bin) bins += cat(",bin_", bin);
    return new std::vector<Table>{
        {"stats", "step,name,kind,rank,min,max,mean,norm,zero_fraction,nans,infs,shape,dtype",
         "step,name,kind,norm"},
        {"histograms", bins, bins},
        {"alerts", "step,kind,name,ranks,message", "step,kind,message"},
        {"scalars", "step,name,value", "step,name,value"},
        {"timings", "step,rank,host,step_ms,before_ms,backward_ms,communication_ms,waiting_ms",
         "step,rank,step_ms"},
        {"checksums", "step,weights,optimizer_state", "step,weights,optimizer_state"}};
  }();
  return *tables;
}

const Table& table_named(std::string_view stem) {
  const auto found = std::ranges::find(all_tables(), stem, &Table::stem);
  if (found == all_tables().end()) throw UsageError(cat("a monitor has no table ", stem, "."));
  return *found;
}

std::string text_cell(std::string_view text) {
  const auto first_is = [&](const char* skipped, std::string_view marks) {
    const std::size_t at = text.find_first_not_of(skipped);
    return at != text.npos && marks.find(text[at]) != marks.npos;
  };
  const bool formula = first_is("' \t\n\v\f\r\x1c\x1d\x1e\x1f", "-=+@") || first_is("'", "\t\r");
  const char* quote = text.find_first_of("\",;\t\r\n") != text.npos ? "\"" : "";
  std::string cell = std::string(quote) + (formula ? "'" : "");
  for (const char letter : text) cell.append(letter == '"' ? 2 : 1, letter);
  return cell + quote;
}

std::vector<fs::path> parts_of(const fs::path& folder, const Table& table) {
  const std::regex name(table.stem + R"((-\d+|\.brigade)?\.csv)");
  std::vector<fs::path> parts;
  std::error_code missing;
  for (const fs::path& path : fs::directory_iterator(folder, missing)) {
    if (std::regex_match(path.filename().string(), name) && TableReader(path, table).is_table()) {
      parts.push_back(path);
    }
  }
  std::ranges::sort(parts);
  return parts;
}

TableReader::TableReader(const fs::path& path, const Table& table) {
  if (!fs::is_regular_file(path)) return;
  text_ = std::make_unique<std::ifstream>(path);
  if (next(head_) && (head_ == table.header + "\n" || head_ == table.header + "\r\n")) {
    columns_ = cells_of(table.header, separator_);
    return;
  }
  std::string text;
  try {
    text = text_of(std::exchange(head_, "") + cat(text_->rdbuf()));
  } catch (const UsageError&) {
    return;  // it is no text
  }
  for (std::size_t at = 0; (at = text.find('\r', at)) != text.npos; ++at) {
    if (text[at + 1] != '\n') text[at] = '\n';
  }
  text_ = std::make_unique<std::istringstream>(std::move(text));
  decoded_ = true;
  std::string line;
  for (int count = 0; count < most_title_lines && std::getline(*text_, line); ++count) {
    head_ += line + "\n";
    for (const char separator : {',', ';', '\t', '|'}) {
      auto labels = cells_of(line, separator);
      std::ranges::transform(labels, labels.begin(), label_of);
      const auto has = [&](const std::string& name) { return std::ranges::count(labels, name); };
      if (std::ranges::all_of(cells_of(table.required, ','), has)) {
        separator_ = separator;
        columns_ = std::move(labels);
        return;
      }
    }
  }
}

bool TableReader::next(std::string& row) {
  row.clear();
  bool quoted = false;
  for (std::string line; (row.empty() || quoted) && std::getline(*text_, line);) {
    quoted = quoted != has_open_quote(line);
    row.append(line).append(text_->eof() ? "" : "\n");
  }
  if (text_->bad()) throw Error(cat("a table cannot be read: ", describe_errno(errno), "."));
  return !row.empty();
}

std::string TableReader::cell(std::string_view row, std::string_view column) const {
  const std::size_t place = std::ranges::find(columns_, column) - columns_.begin();
  const auto cells = cells_of(row, separator_, place + 1);
  return place < cells.size() ? cells[place] : "";
}

std::uint64_t TableReader::step_of(std::string_view row) const {
  std::string text = cell(row, "step");
  if (text.find_first_not_of("0123456789") != text.npos) {
    // A spreadsheet may have written 1200 as "1,200", "1 200", "1200,0" or "1.2E+03".
    static const std::regex grouping(R"([\s']|[^ -~]|[.,](?=\d{3}([.,]|$)))");
    text = std::regex_replace(text.substr(0, 40), grouping, "");
    std::ranges::replace(text, ',', '.');
  }
  double step = 0;
  std::from_chars(text.data(), text.data() + text.size(), step);
  return step > 0 && step < static_cast<double>(step_limit) ? static_cast<std::uint64_t>(step) : 0;
}

bool TableReader::is_whole(std::string_view row) const {
  return !has_open_quote(row) && (row.ends_with('\n') || !cell(row, columns_.back()).empty());
}

}  // namespace brigade::monitor
