#include "monitor/round_log.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace brigade::monitor {
namespace {

// Bounds the memory of a script that never steps.
constexpr std::size_t most_backwards = 256;

}  // namespace

void RoundLog::set_rows(const std::vector<std::string>& names) {
  std::unordered_map<std::string, std::size_t> rows;
  for (const std::string& name : names) rows.emplace(name, rows.size());
  rows_ = std::make_shared<const decltype(rows)>(std::move(rows));
  names_.reset();
}

void RoundLog::add(RoundStatistics round) {
  const std::lock_guard lock(mutex_);
  if (!round.follow_up || backwards_.empty()) backwards_.emplace_back();
  backwards_.back().push_back(std::move(round));
  if (backwards_.size() > most_backwards) backwards_.pop_front();
}

template <class Visit>
void RoundLog::for_each_row(const Backward& backward, const Visit& visit) {
  for (const RoundStatistics& round : backward) {
    if (names_ != round.names) {
      names_ = round.names;
      rows_of_names_.clear();
      for (const std::string& name : *names_) {
        const auto found = rows_->find(name);
        rows_of_names_.push_back(found == rows_->end() ? rows_->size() : found->second);
      }
    }
    for (std::size_t tensor = 0; tensor < round.entries.size(); ++tensor) {
      const std::size_t row = rows_of_names_[tensor];
      if (row < rows_->size() && round.entries[tensor].reduced) visit(row, round.entries[tensor]);
    }
  }
}

std::shared_ptr<RoundLog> RoundLog::detach() {
  const std::lock_guard lock(mutex_);
  if (backwards_.empty()) return nullptr;
  for_each_row(backwards_.back(), [](auto&&...) {});  // so that the names are looked up only once
  auto log = std::make_shared<RoundLog>(std::vector<std::string>{});
  log->rows_ = rows_;
  log->names_ = names_;
  log->rows_of_names_ = rows_of_names_;
  log->backwards_.swap(backwards_);
  return log;
}

std::vector<std::size_t> RoundLog::absent() {
  const std::lock_guard lock(mutex_);
  std::vector<bool> present(rows_->size());
  if (!backwards_.empty()) {
    for_each_row(backwards_.back(), [&](std::size_t row, const auto&) { present[row] = true; });
  }
  std::vector<std::size_t> rows;
  for (std::size_t row = 0; row < present.size(); ++row) {
    if (!present[row]) rows.push_back(row);
  }
  return rows;
}

std::vector<RoundLog::Row> RoundLog::take() {
  {
    const std::lock_guard lock(mutex_);
    taken_ = std::exchange(backwards_, {});
  }
  const std::deque<Backward>& backwards = taken_;
  origin_.reset();
  if (backwards.empty()) return {};
  for (const Backward& backward : backwards)
    std::ranges::for_each(backward, &RoundStatistics::wait);

  std::vector<Row> rows(rows_->size());
  for_each_row(backwards.back(), [&](std::size_t row, const RoundStatistics::Entry& entry) {
    rows[row] = {true, !entry.late.empty(), *entry.reduced, *entry.local};
  });
  std::size_t first = backwards.size();
  while (first > 0 && !finite(backwards[first - 1])) --first;
  if (first < backwards.size()) find_origin(backwards[first]);
  return rows;
}

double RoundLog::own_norm(std::optional<std::size_t> row) {
  std::vector<std::pair<double, double>> squares;  // averaged, and own
  for (const Backward& backward : taken_) {
    auto& sums = squares.emplace_back();
    for_each_row(backward, [&](std::size_t at, const RoundStatistics::Entry& entry) {
      if (row && at != *row) return;
      sums.first += entry.reduced->sum_of_squares;
      sums.second += entry.whole_local().sum_of_squares;
    });
  }
  const auto first = std::ranges::find_if(
      squares, [&](const auto& sums) { return 4 * sums.first >= squares.back().first; });
  return first == squares.end() ? 0 : std::sqrt(first->second);
}

bool RoundLog::finite(const Backward& backward) {
  std::uint64_t others = 0;
  for_each_row(backward, [&](std::size_t, const RoundStatistics::Entry& entry) {
    others += entry.reduced->nans + entry.reduced->infs;
  });
  return others == 0;
}

void RoundLog::find_origin(const Backward& backward) {
  for_each_row(backward, [&](std::size_t row, const RoundStatistics::Entry& entry) {
    const Statistics own = entry.whole_local();
    if (own.nans + own.infs == 0 || (origin_ && origin_->arrival <= entry.arrival)) return;
    origin_ = {row, entry.arrival};
  });
}

}  // namespace brigade::monitor
