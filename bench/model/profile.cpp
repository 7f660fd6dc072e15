#include "profile.h"

#include <brigade/error.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <fstream>
#include <map>
#include <numeric>

#include "core/encoding.h"
#include "core/text.h"
#include "sheet.h"

namespace brigade::bench {
namespace {

constexpr int format_version = 1;
constexpr std::size_t most_file_bytes = 64 << 20;
constexpr double most_elements = 1e12;
constexpr double most_bytes = 1e15;  // of all the tensors
constexpr double most_ms = 3.6e6;

enum class Column : std::uint8_t { name, shape, dtype, normalization, ready };
using Columns = std::map<Column, std::size_t>;

// Without case, spaces or punctuation.
std::string key_of(const std::string& cell) {
  std::string key = lower_case(cell);
  std::erase_if(key, [](unsigned char c) { return std::isalnum(c) == 0; });
  return key;
}

Columns columns_in(const Row& row) {
  using enum Column;
  static const std::map<std::string, Column> known{{"name", name},
                                                   {"names", name},
                                                   {"parameter", name},
                                                   {"tensor", name},
                                                   {"layer", name},
                                                   {"shape", shape},
                                                   {"shapes", shape},
                                                   {"size", shape},
                                                   {"dtype", dtype},
                                                   {"type", dtype},
                                                   {"readyms", ready},
                                                   {"normalization", normalization},
                                                   {"normalisation", normalization}};
  Columns columns;
  for (std::size_t i = 0; i < row.cells.size(); ++i) {
    const auto found = known.find(key_of(row.cells[i]));
    if (found == known.end()) continue;
    // A column with the very name comes before one with a synonym.
    if (found->first == "name" || found->first == "shape" || found->first == "dtype") {
      columns[found->second] = i;
    }
    columns.emplace(found->second, i);
  }
  return columns;
}

std::optional<double> number_in(std::string_view text) {
  double number = 0;
  if (text.starts_with('+')) text.remove_prefix(1);
  const auto [rest, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc{} || rest != text.data() + text.size()) return std::nullopt;
  return number;
}

// As in 2,304 or 1.234.567, which may be one number or several.
bool looks_grouped(std::string_view text, char mark) {
  const auto first = text.find(mark);
  if (first == 0 || first > 3 || text[0] == '0' || (text.size() - first) % 4 != 0) return false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const bool at_mark = i >= first && (i - first) % 4 == 0;
    if (at_mark ? text[i] != mark : std::isdigit(static_cast<unsigned char>(text[i])) == 0) {
      return false;
    }
  }
  return true;
}

// 64x3x7x7, 64*3, [64, 3], (64,), torch.Size([64]), 64 3, or [] for a scalar.
std::size_t parse_shape(const std::string& cell) {
  for (const char mark : {',', '.', ' '}) {
    if (!looks_grouped(cell, mark)) continue;
    throw UsageError(cat("the shape \"", cell, "\" may be one number or several. Write 2304 ",
                         "without a separator, and 2x304 with an x"));
  }
  const UsageError refusal(cat('"', cell, "\" is not a shape. Write it as 64x3x7x7"));
  std::string text = lower_case(cell);
  if (text.starts_with("torch.size")) text.erase(0, 10);
  if (text.empty() || text.starts_with('x') || text.ends_with('x')) throw UsageError(refusal);
  std::ranges::replace_if(
      text, [](char c) { return std::string_view("x*,;[]()").find(c) != std::string::npos; }, ' ');
  double count = 1;
  std::istringstream words(text);
  for (std::string word; words >> word;) {
    const double size = number_in(word).value_or(-1);
    if (!(size >= 0 && size <= most_elements) ||
        size != static_cast<double>(static_cast<std::size_t>(size))) {
      throw UsageError(refusal);
    }
    if ((count *= size) > most_elements) {
      throw UsageError(cat("the shape ", cell, " has more than ", most_elements, " elements"));
    }
  }
  return static_cast<std::size_t>(count);
}

// Of two different marks the later is the decimal one. A lone comma is decimal too, unless it could
// mark thousands in a file whose cells commas divide.
double parse_milliseconds(const std::string& cell, char separator) {
  std::string text = lower_case(cell);
  if (text.ends_with("ms")) text.resize(text.size() - 2);
  std::erase(text, ' ');
  if (separator == ',' && looks_grouped(text, ',')) {
    throw UsageError(cat("the time \"", cell, "\" has a comma that may or may not be decimal. ",
                         "Write 1234 or 1.234"));
  }
  const auto last = text.find_last_of(",.");
  if (last != std::string::npos) std::erase(text, text[last] == ',' ? '.' : ',');
  std::ranges::replace(text, ',', '.');
  const double time = number_in(text).value_or(-1);
  if (!(time >= 0 && time <= most_ms)) {
    throw UsageError(cat("ready_ms is \"", cell, "\", not a time from 0 to ", most_ms / 1e3, " s"));
  }
  return time;
}

DType parse_type(const std::string& cell) {
  using enum DType;
  static const std::map<std::string, DType> known{
      {"", fp32},     {"fp32", fp32},    {"float32", fp32}, {"float", fp32},
      {"fp64", fp64}, {"float64", fp64}, {"double", fp64},  {"fp16", fp16},
      {"half", fp16}, {"float16", fp16}, {"bf16", bf16},    {"bfloat16", bf16}};
  const std::string key = key_of(cell);
  const auto found = known.find(key.starts_with("torch") ? key.substr(5) : key);
  if (found != known.end()) return found->second;
  throw UsageError(cat('"', cell, "\" is not a type. Use fp32, fp64, fp16 or bf16"));
}

bool parse_flag(const std::string& cell) {
  const std::string key = key_of(cell);
  if (number_in(cell) == 1 || key == "true" || key == "yes" || key == "y") return true;
  if (number_in(cell) == 0 || key == "false" || key == "no" || key == "n" || key.empty())
    return false;
  throw UsageError(cat("normalization is \"", cell, "\". Write 1 or 0"));
}

void check_version(const Row& row) {
  const std::string key = key_of(row.cells.front());
  if (!key.starts_with("brigadeprofile") || row.cells.size() > 2) return;
  if (const double version = number_in(key.substr(14)).value_or(0); version > format_version) {
    throw UsageError(cat("this profile is in format ", version, ", and this brigade reads formats ",
                         "up to ", format_version, ". Upgrade brigade"));
  }
}

void add_row(Profile& profile, const Row& row, const Columns& columns, char separator) {
  const auto text = [&](Column column) {
    const auto found = columns.find(column);
    const bool present = found != columns.end() && found->second < row.cells.size();
    return present ? row.cells[found->second] : std::string();
  };
  const auto cell = [&](Column column) { return plain(text(column)); };
  std::string name = text(Column::name);
  if (name.empty()) throw UsageError("the tensor has no name");
  if (name.starts_with('\'')) name.erase(0, 1);  // it keeps a spreadsheet from running the name
  if (cell(Column::shape).empty()) {
    throw UsageError(cat('"', name, "\" has no shape. A row reads like: fc.weight,1000x2048"));
  }
  profile.tensors.push_back({name, parse_shape(cell(Column::shape)),
                             parse_type(cell(Column::dtype)), DeviceId{},
                             parse_flag(cell(Column::normalization))});
  if (columns.contains(Column::ready)) {
    profile.ready.push_back(parse_milliseconds(cell(Column::ready), separator) / 1e3);
  }
}

void set_times(Profile& profile, const std::string& source, std::optional<double> backward_ms) {
  if (backward_ms && !(*backward_ms >= 0 && *backward_ms <= most_ms)) {
    throw UsageError(cat("--backward-ms must be from 0 to 3600000, not ", *backward_ms, "."));
  }
  if (profile.ready.empty() && !backward_ms) {
    throw UsageError(cat(source, " has no ready_ms column, so say how long backward takes, as in ",
                         "--backward-ms 120."));
  }
  if (!backward_ms) return;
  if (profile.ready.empty() || profile.backward() == 0) {
    profile.ready.resize(profile.tensors.size());
    double elements = 0;
    for (std::size_t i = profile.tensors.size(); i-- > 0;) {
      profile.ready[i] = elements += static_cast<double>(profile.tensors[i].count);
    }
  }
  const double recorded = profile.backward();
  for (double& time : profile.ready) time = time / recorded * *backward_ms / 1e3;
}

Sheet sheet_of(std::string_view text, const std::string& source) {
  if (text.starts_with("PK\x03\x04")) {
    throw UsageError(cat(source, " is a workbook or a checkpoint. A profile is a CSV file."));
  }
  try {
    return read_sheet(text_of(text));
  } catch (const UsageError& error) {
    throw UsageError(cat(source, " cannot be read as a profile: ", error.what(), "."));
  }
}

// A message quotes a cell, which may be as long as the file.
std::string shortened(const std::string& message) {
  constexpr std::size_t kept = 200;
  if (message.size() <= 2 * kept) return message;
  return cat(message.substr(0, kept), " ... ", message.substr(message.size() - kept));
}

}  // namespace

double Profile::backward() const { return std::ranges::max(ready); }

std::size_t Profile::bytes() const {
  std::size_t total = 0;
  for (const TensorSpec& tensor : tensors) total += tensor.count * size_of(tensor.type);
  return total;
}

std::vector<std::size_t> Profile::order() const {
  std::vector<std::size_t> indices(tensors.size());
  std::iota(indices.rbegin(), indices.rend(), 0);
  std::ranges::stable_sort(indices, {}, [&](std::size_t index) { return ready[index]; });
  return indices;
}

std::string profile_text(const std::string& model) {
  static const std::map<std::string, std::string_view> shipped{
#include "shipped_profiles.inc"
  };
  std::string names;
  for (const auto& [name, text] : shipped) {
    const bool is_path = model.find_first_of("./") != std::string::npos;
    if (!is_path && key_of(name) == key_of(model)) return std::string(text);
    names += name + ", ";
  }
  std::ifstream file(model, std::ios::binary);
  std::string text;
  for (std::string piece(1 << 16, '\0'); file && text.size() <= most_file_bytes;) {
    file.read(piece.data(), std::ssize(piece));
    text.append(piece, 0, file.gcount());
  }
  if (text.size() > most_file_bytes) {
    throw UsageError(
        cat(model, " is larger than a profile may be, ", describe_bytes(most_file_bytes), "."));
  }
  if (!file.eof()) {
    throw UsageError(cat("cannot read ", model, ": ", describe_errno(errno), ". --model takes ",
                         names, "or a CSV file."));
  }
  return text;
}

Profile parse_profile(std::string_view text, const std::string& source,
                      std::optional<double> backward_ms) {
  const Sheet sheet = sheet_of(text, source);
  // Whatever stands above a header is a title. Without one, the columns are name and shape.
  const auto header = std::ranges::find_if(sheet.rows, [](const Row& row) {
    const Columns found = columns_in(row);
    return found.contains(Column::name) && found.contains(Column::shape);
  });
  const bool headed = header != sheet.rows.end();
  const Columns columns =
      headed ? columns_in(*header) : Columns{{Column::name, 0}, {Column::shape, 1}};
  const std::size_t width = headed ? header->cells.size() : 2;

  Profile profile;
  double bytes = 0;
  std::map<std::string, std::size_t> lines;
  for (const Row& row : sheet.rows) {
    try {
      check_version(row);
      const bool title = headed ? row.line <= header->line || row.cells == header->cells
                                : lines.empty() && row.cells.size() == 1;
      if (title || plain(row.cells.front()).starts_with('#')) continue;
      if (row.cells.size() > width) {
        throw UsageError(cat("it has ", row.cells.size(), " cells, but there are ", width,
                             " columns. Write a shape as 64x3x7x7, and name any columns beyond ",
                             "name and shape in a header"));
      }
      add_row(profile, row, columns, sheet.separator);
      const TensorSpec& tensor = profile.tensors.back();
      if ((bytes += static_cast<double>(tensor.count * size_of(tensor.type))) > most_bytes) {
        throw UsageError(cat("the tensors so far have more than ", most_bytes, " bytes"));
      }
      const auto [first, is_new] = lines.emplace(tensor.name, row.line);
      if (!is_new) throw UsageError(cat(first->first, " is on line ", first->second, " too"));
    } catch (const UsageError& error) {
      throw UsageError(cat(source, ", line ", row.line, ": ", shortened(error.what()), "."));
    }
  }
  if (bytes == 0) {
    throw UsageError(cat(source, " holds no gradients. A row reads like: fc.weight,1000x2048"));
  }
  set_times(profile, source, backward_ms);
  return profile;
}

}  // namespace brigade::bench
