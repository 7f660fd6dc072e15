#include "monitor/survey.h"

#include <brigade/error.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/text.h"
#include "core/thread_pool.h"
#include "kernels/cpu/kernels.h"

namespace brigade::monitor {
namespace {

// A piece takes several times as long to measure as a thread takes to start.
constexpr std::size_t piece_elements = 1 << 19;

struct Piece {
  std::size_t item = 0;
  std::size_t first = 0;
  std::size_t count = 0;
};

// Cuts items into pieces, measures those on several threads, and merges the results in order.
template <class Count, class Measure, class Merge>
void in_pieces(std::size_t items, int threads, Count count_of, Measure measure, Merge merge) {
  std::vector<Piece> pieces;
  std::size_t total = 0;
  for (std::size_t item = 0; item < items; ++item) {
    const std::size_t count = count_of(item);
    for (std::size_t first = 0; first < count; first += piece_elements) {
      pieces.push_back({item, first, std::min(piece_elements, count - first)});
    }
    total += count;
  }
  std::vector<decltype(measure(Piece{}))> results(pieces.size());
  ThreadPool(std::min<std::size_t>(threads, total / piece_elements), "the monitor's statistics")
      .for_each(0, pieces.size(), [&](std::size_t at) { results[at] = measure(pieces[at]); });
  for (std::size_t at = 0; at < pieces.size(); ++at) merge(pieces[at].item, results[at]);
}

}  // namespace

Statistics unscaled(Statistics statistics, double scale) {
  statistics.min /= scale;
  statistics.max /= scale;
  statistics.sum /= scale;
  statistics.sum_of_squares /= scale * scale;
  return statistics;
}

void Survey::check(std::size_t row) const {
  if (row >= values_.size()) throw UsageError(cat("a survey has no row ", row, "."));
}

void Survey::add(std::span<const Values> tensors, double scale, const Where& where) {
  const std::lock_guard lock(mutex_);
  for (const Values& tensor : tensors) check(tensor.row);
  if (where.device) {
    std::map<DType, std::vector<Values>> launches;
    for (const Values& tensor : tensors) launches[tensor.type].push_back(tensor);
    for (const auto& [type, alike] : launches) queue(alike, scale, where);
    return settle(false);
  }
  in_pieces(
      tensors.size(), where.threads, [&](std::size_t item) { return tensors[item].count; },
      [&](Piece piece) {
        const Values& tensor = tensors[piece.item];
        Statistics found;
        cpu::measure(
            static_cast<const std::byte*>(tensor.data) + piece.first * size_of(tensor.type),
            tensor.type, piece.count, {&found, eps_ * scale});
        return unscaled(found, scale);
      },
      [&](std::size_t item, const Statistics& found) { values_[tensors[item].row].merge(found); });
}

void Survey::add(std::span<const State> states, const Where& where) {
  const std::lock_guard lock(mutex_);
  for (const State& state : states) check(state.row);
  states_.resize(values_.size());
  if (where.device) {
    for (const State& state : states) queue(state, where);
    return settle(false);
  }
  in_pieces(
      states.size(), where.threads, [&](std::size_t item) { return states[item].moments.count; },
      [&](Piece piece) {
        return cpu::measure(states[piece.item].moments.part(piece.first, piece.count), eps_);
      },
      [&](std::size_t item, const MomentStatistics& found) {
        states_[states[item].row].merge(found);
      });
}

void Survey::add(std::size_t row, const MomentStatistics& figures) {
  const std::lock_guard lock(mutex_);
  check(row);
  states_.resize(values_.size());
  states_[row].merge(figures);
}

void Survey::queue(const std::vector<Values>& tensors, double scale, const Where& where) {
  Device& device = *where.device;
  const auto table = device.allocate_statistics(tensors.size());
  MeasureJob job{{}, tensors.front().type, {table, eps_ * scale}};
  for (const Values& tensor : tensors) job.spans.push_back({tensor.data, 0, tensor.count});
  device.measure(where.stream, std::move(job));
  pending_.push_back({device.record(where.stream), [this, tensors, table, scale] {
                        for (std::size_t i = 0; i < tensors.size(); ++i) {
                          values_[tensors[i].row].merge(unscaled(table.get()[i], scale));
                        }
                      }});
}

void Survey::queue(const State& state, const Where& where) {
  using enum MomentStatistics::Kind;
  constexpr std::size_t histogram_bytes = 2 * sizeof(Histogram);
  Device& device = *where.device;
  auto& scratch = scratch_[{device.id(), where.stream}];
  if (!scratch) scratch = device.allocate(3 * scratch_bytes_ + histogram_bytes);
  const auto array = [&](std::size_t index) { return scratch.get() + index * scratch_bytes_; };
  const DType real = state.moments.type == DType::fp64 ? DType::fp64 : DType::fp32;
  const std::size_t most = scratch_bytes_ / size_of(real);
  const std::size_t pieces = (state.moments.count + most - 1) / most;

  // Each piece's figures, and after them the histograms.
  const auto table =
      device.allocate_statistics(pieces * kinds + histogram_bytes / sizeof(Statistics) + 1);
  const auto readings = [&](std::size_t piece, MomentStatistics::Kind kind) {
    return Readings{{table, table.get() + piece * kinds + kind}, eps_};
  };
  device.zero(where.stream, array(3), histogram_bytes);
  for (std::size_t piece = 0; piece < pieces; ++piece) {
    const std::size_t count = std::min(most, state.moments.count - piece * most);
    const Moments part = state.moments.part(piece * most, count);
    device.derive(where.stream,
                  {part, array(0), array(1), array(2), reinterpret_cast<std::uint64_t*>(array(3))});
    device.measure(where.stream, {{{part.exp_avg, 0, count}, {part.exp_avg_sq, 0, count}},
                                  part.type,
                                  readings(piece, exp_avg)});
    const std::size_t directions = part.gradient != nullptr ? count : 0;
    device.measure(where.stream,
                   {{{array(0), 0, count}, {array(1), 0, count}, {array(2), 0, directions}},
                    real,
                    readings(piece, update)});
  }
  device.copy(where.stream, table.get() + pieces * kinds, array(3), histogram_bytes);

  pending_.push_back({device.record(where.stream), [this, row = state.row, table, pieces] {
                        MomentStatistics found;
                        for (std::size_t i = 0; i < pieces * kinds; ++i) {
                          found.of[i % kinds].merge(table.get()[i]);
                        }
                        const auto* bins =
                            reinterpret_cast<const std::byte*>(table.get() + pieces * kinds);
                        std::memcpy(&found.updates, bins, sizeof(Histogram));
                        std::memcpy(&found.ratios, bins + sizeof(Histogram), sizeof(Histogram));
                        states_[row].merge(found);
                      }});
}

void Survey::settle(bool wait) {
  for (; !pending_.empty(); pending_.pop_front()) {
    if (const EventPtr& event = pending_.front().event; event && wait) {
      event->synchronize();
    } else if (event && !event->done()) {
      return;
    }
    pending_.front().apply();
  }
}

void Survey::clear(std::size_t row) {
  const std::lock_guard lock(mutex_);
  check(row);
  pending_.push_back({nullptr, [this, row] { values_[row] = {}; }});
  settle(false);
}

void Survey::grow(std::size_t rows) {
  const std::lock_guard lock(mutex_);
  values_.resize(std::max(rows, values_.size()));
  if (!states_.empty()) states_.resize(values_.size());
}

std::vector<Statistics> Survey::take_values() {
  const std::lock_guard lock(mutex_);
  settle(true);
  std::vector<Statistics> taken(values_.size());
  taken.swap(values_);
  return taken;
}

std::vector<MomentStatistics> Survey::take_states() {
  const std::lock_guard lock(mutex_);
  settle(true);
  states_.resize(values_.size());
  return std::exchange(states_, {});
}

}  // namespace brigade::monitor
