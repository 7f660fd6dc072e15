// The derived values exist for one tile at a time, in the first-level cache.
#include "kernels/cpu/moments.h"

#include <algorithm>

#include "kernels/cpu/kernels.h"

namespace brigade::cpu {
namespace {

constexpr std::size_t kTile = 1024;
constexpr std::size_t kSide = kBins + 1;
// Counts of this many elements fit 32 bits.
constexpr std::size_t kMostCounted = std::size_t{1} << 30;

template <class R>
constexpr DType kType = std::is_same_v<R, double> ? DType::fp64 : DType::fp32;

// The values as R, measured on the way.
template <class R>
const R* read(const void* data, DType type, std::size_t count, R* buffer, Probe probe) {
  if (type == kType<R>) {
    measure(data, type, count, probe);
    return static_cast<const R*>(data);
  }
  pack({data, type, buffer, kType<R>, count, 1, probe});
  return buffer;
}

// Counting is the one step without vectors, so both histograms share one count of pairs of bins.
// Neighbours use different copies of it, as they often hit the same pair.
class Pairs {
 public:
  void add(const int* pairs, std::size_t count) {
#pragma GCC unroll 4
    for (std::size_t i = 0; i < count; ++i) ++counts_[pairs[i]][i % kCopies];
  }

  void split(Histogram& rows, Histogram& columns) const {
    for (std::size_t pair = 0; pair < counts_.size(); ++pair) {
      std::uint64_t total = 0;
      for (const std::uint32_t count : counts_[pair]) total += count;
      if (pair / kSide < kBins) rows[pair / kSide] += total;
      if (pair % kSide < kBins) columns[pair % kSide] += total;
    }
  }

 private:
  static constexpr std::size_t kCopies = 4;
  std::array<std::array<std::uint32_t, kCopies>, kSide * kSide> counts_{};
};

template <class R>
MomentStatistics run(const Moments& moments, double eps) {
  using enum MomentStatistics::Kind;
  MomentStatistics found;
  const auto probe = [&](MomentStatistics::Kind kind) { return Probe{&found.of[kind], eps}; };
  const AdamTerms<R> terms(moments);
  Pairs histogram;
  alignas(64) std::array<R, kTile> firsts;
  alignas(64) std::array<R, kTile> seconds;
  alignas(64) std::array<R, kTile> updates;
  alignas(64) std::array<R, kTile> ratios;
  alignas(64) std::array<int, kTile> pairs;

  for (std::size_t at = 0; at < moments.count; at += kTile) {
    const Moments tile = moments.part(at, std::min(kTile, moments.count - at));
    const std::size_t count = tile.count;
    const R* first = read(tile.exp_avg, tile.type, count, firsts.data(), probe(exp_avg));
    const R* second = read(tile.exp_avg_sq, tile.type, count, seconds.data(), probe(exp_avg_sq));
    for (std::size_t i = 0; i < count; ++i) {
      terms.derive(first[i], second[i], updates[i], ratios[i]);
      pairs[i] = bin_of(updates[i]) * static_cast<int>(kSide) + bin_of(ratios[i]);
    }
    histogram.add(pairs.data(), count);
    measure(updates.data(), kType<R>, count, probe(update));
    measure(ratios.data(), kType<R>, count, probe(ratio));
    if (tile.gradient == nullptr) continue;

    const R* gradient = read(tile.gradient, tile.gradient_type, count, seconds.data(), {});
    for (std::size_t i = 0; i < count; ++i) updates[i] = agreement(gradient[i], first[i]);
    measure(updates.data(), kType<R>, count, probe(direction));
  }
  histogram.split(found.updates, found.ratios);
  return found;
}

}  // namespace

MomentStatistics measure(const Moments& moments, double eps) {
  MomentStatistics total;
  for (std::size_t at = 0; at < moments.count; at += kMostCounted) {
    const Moments part = moments.part(at, std::min(kMostCounted, moments.count - at));
    total.merge(moments.type == DType::fp64 ? run<double>(part, eps) : run<float>(part, eps));
  }
  return total;
}

}  // namespace brigade::cpu
