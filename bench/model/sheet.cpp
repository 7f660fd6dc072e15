#include "sheet.h"

#include <brigade/error.h>

#include <algorithm>
#include <cctype>

#include "core/text.h"

namespace brigade::bench {
namespace {

// More than fit into the largest profile, as brigade writes them.
constexpr std::size_t most_rows = 4'000'000;
// What lies beyond is part of the last cell.
constexpr std::size_t most_cells = 64;
// The separator is guessed from so much of the text.
constexpr std::size_t sample_bytes = 1 << 20;

constexpr std::string_view blanks = " \t\x1a";
constexpr auto nowhere = std::string_view::npos;

std::string replaced(std::string_view text, std::string_view from, std::string_view to) {
  std::string result;
  for (auto at = text.find(from); at != nowhere; at = text.find(from)) {
    (result += text.substr(0, at)) += to;
    text.remove_prefix(at + from.size());
  }
  return result += text;
}

// Cuts a text into rows, in one pass.
class Scanner {
 public:
  Scanner(std::string_view text, char separator) : text_(text), separator_(separator) {}

  std::vector<Row> rows() {
    std::vector<Row> found;
    for (; at_ < text_.size(); ++line_) {
      if (!ends_line(at_)) {
        if (Row next = row(); !next.cells.empty()) found.push_back(std::move(next));
      }
      if (found.size() > most_rows) throw UsageError(cat("it has over ", most_rows, " rows"));
      if (!skip("\r\n")) ++at_;
    }
    return found;
  }

 private:
  bool ends_line(std::size_t at) const {
    return at >= text_.size() || text_[at] == '\n' || text_[at] == '\r';
  }

  bool skip(std::string_view word) {
    const bool there = text_.substr(at_).starts_with(word);
    if (there) at_ += word.size();
    return there;
  }

  std::size_t after_blanks(std::size_t at) const {
    while (at < text_.size() && text_[at] != separator_ && blanks.find(text_[at]) != nowhere) ++at;
    return at;
  }

  Row row() {
    skip("\ufeff");
    Row found{line_, {cell()}};
    while (!ends_line(at_)) {
      ++at_;
      if (found.cells.size() < most_cells) found.cells.emplace_back();
      found.cells.back() += cell();
    }
    const auto is_empty = [](const std::string& cell) {
      return cell.empty() || plain(cell).empty();
    };
    while (!found.cells.empty() && is_empty(found.cells.back())) found.cells.pop_back();
    found.cells.shrink_to_fit();
    return found;
  }

  std::string cell() {
    at_ = after_blanks(at_);
    std::string text = skip("\"") ? quoted() : "";
    const std::size_t begin = at_;
    for (int depth = 0; !ends_line(at_); ++at_) {
      const char c = text_[at_];
      if (c == separator_ && (depth <= 0 || !bracket_closes())) break;
      depth += (c == '[' || c == '(' ? 1 : 0) - (c == ']' || c == ')' ? 1 : 0);
    }
    const std::string_view rest = text_.substr(begin, at_ - begin);
    return text += rest.substr(0, rest.find_last_not_of(blanks) + 1);
  }

  // Whether one does so later in this line.
  bool bracket_closes() {
    if (closer_ <= at_) closer_ = text_.find_first_of(")]\r\n", at_);
    return !ends_line(closer_);
  }

  // A quote that is not closed at the end of a cell is a stray one, and reaches no further line.
  std::string quoted() {
    std::size_t close = text_.find('"', at_);
    while (close != nowhere && text_.substr(close).starts_with("\"\"")) {
      close = text_.find('"', close + 2);
    }
    const std::size_t next = close == nowhere ? nowhere : after_blanks(close + 1);
    const bool stray = close == nowhere || !(ends_line(next) || text_[next] == separator_);
    std::string text;
    for (; at_ != close && !(stray && ends_line(at_)); ++at_) {
      if (ends_line(at_) && !text_.substr(at_).starts_with("\r\n")) ++line_;
      if (text_[at_] == '"') ++at_;
      text += text_[at_];
    }
    skip("\"");
    return text;
  }

  std::string_view text_;
  char separator_;
  std::size_t at_ = 0;
  std::size_t line_ = 1;
  std::size_t closer_ = 0;  // the last bracket or line break that bracket_closes() found
};

}  // namespace

// The separator is the one that divides the most rows. A comma loses a tie, since it may also
// stand in a number or a shape.
Sheet read_sheet(std::string_view bytes) {
  const std::string_view sample = bytes.substr(0, sample_bytes);
  const char separator = std::ranges::max(std::string_view("\t;|,"), {}, [&](char candidate) {
    return std::ranges::count_if(Scanner(sample, candidate).rows(),
                                 [](const Row& row) { return row.cells.size() > 1; });
  });
  return {separator, Scanner(bytes, separator).rows()};
}

std::string plain(std::string_view cell) {
  const std::string text =
      replaced(replaced(replaced(cell, "\u00a0", " "), "\u202f", " "), "\u00d7", "x");
  const auto first = text.find_first_not_of(blanks);
  return first == nowhere ? "" : text.substr(first, text.find_last_not_of(blanks) - first + 1);
}

std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return lower;
}

}  // namespace brigade::bench
