#include "monitor/stats_form.h"

#include <brigade/error.h>

#include <array>
#include <charconv>
#include <cmath>

#include "core/text.h"

namespace brigade::monitor {
namespace {

constexpr std::size_t counts_per_row = 2;
constexpr int digits = 9;  // which tell any two floats apart

template <class... Number>
void append(std::string& text, Number... number) {
  std::array<char, 32> cell{};
  text.append(cell.data(), std::to_chars(cell.begin(), cell.end(), number...).ptr) += ',';
}

}  // namespace

std::string StatsForm::fill(std::uint64_t step, std::span<const double> figures) const {
  if (figures.size() != texts_.size() * figures_per_row) {
    throw UsageError(cat("there are ", figures.size(), " figures for ", texts_.size(), " rows."));
  }
  std::string text;
  auto next = figures.begin();
  for (const auto& [before, after] : texts_) {
    append(text, step);
    text.append(before) += ',';
    for (std::size_t i = counts_per_row; i < figures_per_row; ++i, ++next)
      append(text, std::isnan(*next) ? NAN : *next, std::chars_format::general, digits);
    for (std::size_t i = 0; i < counts_per_row; ++i, ++next)
      append(text, static_cast<std::uint64_t>(*next));
    text.append(after) += '\n';
  }
  return text;
}

}  // namespace brigade::monitor
