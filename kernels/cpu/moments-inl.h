// The statistics of Adam's moments, in vectors. Highway includes this once per target.
//
// The derived values exist for one block at a time, in the first-level cache.
#if defined(BRIGADE_MOMENTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BRIGADE_MOMENTS_INL_H
#undef BRIGADE_MOMENTS_INL_H
#else
#define BRIGADE_MOMENTS_INL_H
#endif

#include <hwy/highway.h>

#include <array>

#include "kernels/cpu/moments.h"
#include "kernels/cpu/tally-inl.h"
#include "kernels/update.h"

#if HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128
HWY_BEFORE_NAMESPACE();
namespace brigade::cpu::HWY_NAMESPACE {

template <class R>
class MomentTally {
 public:
  static constexpr std::size_t kStep = 2 * kLanes<R>;
  static constexpr std::size_t kBlock = kStepsInBlock * kStep;

  HWY_INLINE MomentTally(MomentStatistics& into, double eps)
      : into_(into),
        tallies_{Tally<R>({&into.of[0], eps}), Tally<R>({&into.of[1], eps}),
                 Tally<R>({&into.of[2], eps}), Tally<R>({&into.of[3], eps}),
                 Tally<R>({&into.of[4], eps})} {}

  // Takes whole steps, a block at most. `ahead` is called for each step, so that the caller can
  // prefetch during the arithmetic.
  template <class Ahead>
  HWY_INLINE void add(const Update& job, std::size_t begin, std::size_t end, const Ahead& ahead) {
    const AdamTerms<R> terms = job.terms.adam.as<R>();
    for (std::size_t at = begin; at < end; at += kStep) {
      const Pair<R> first = load_as<R>(job.first, job.state_type, at);
      const Pair<R> second = load_as<R>(job.second, job.state_type, at);
      const Pair<R> gradient =
          job.gradient != nullptr ? load_as<R>(job.gradient, job.gradient_type, at) : first;
      derive(terms, first.a, second.a, gradient.a, at - begin);
      derive(terms, first.b, second.b, gradient.b, at - begin + kLanes<R>);
      ahead(at);
    }
    const std::size_t count = end - begin;
    for (std::size_t kind = 0; kind < kinds_of(job); ++kind) {
      const R* values = values_[kind].data();
      const R scale = kind == Kind::exp_avg_sq ? 0x1p40 : 1;  // it holds squares already
      auto block = Block<R>::empty();
      for (std::size_t at = 0; at < count; at += kStep) {
        const Pair<R> x = Plain<R>::load(values + at);
        block.add(x, x * scale, tallies_[kind].bound());
      }
      tallies_[kind].template add<Plain<R>>(block, values, count, scale);
    }
    for (std::size_t at = 0; at < count; at += kCopies) {
#pragma GCC unroll 4
      for (std::size_t copy = 0; copy < kCopies; ++copy) ++counts_[pairs_[at + copy]][copy];
    }
  }

  // `count` elements have been added, and fewer than 2^32.
  HWY_INLINE void finish(const Update& job, std::size_t count) const {
    for (std::size_t kind = 0; kind < kinds_of(job); ++kind) tallies_[kind].finish(count);
    for (std::size_t pair = 0; pair < counts_.size(); ++pair) {
      std::uint64_t total = 0;
      for (const std::uint32_t part : counts_[pair]) total += part;
      if (pair / kSide < kBins) into_.updates[pair / kSide] += total;
      if (pair % kSide < kBins) into_.ratios[pair % kSide] += total;
    }
  }

 private:
  using Kind = MomentStatistics::Kind;
  using Whole = hn::RebindToSigned<Tag<R>>;
  static constexpr Tag<R> kTag{};
  // Counting is the one step without vectors, so both histograms share one count of pairs of bins.
  // Neighbouring elements use different copies of that count, as they often hit the same pair.
  static constexpr std::size_t kSide = 32;
  static constexpr std::size_t kCopies = 4;
  static_assert(kBins < kSide);

  static HWY_INLINE std::size_t kinds_of(const Update& job) {
    return job.gradient != nullptr ? Kind::kinds : Kind::direction;
  }

  // As bin_of().
  static HWY_INLINE hn::Vec<Whole> bins_of(Vec<R> x) {
    const auto place = hn::Add(hn::Mul(x, hn::Set(kTag, 10)), hn::Set(kTag, R{kBins} / 2));
    const auto inside = hn::Min(hn::Max(place, hn::Zero(kTag)), hn::Set(kTag, kBins - 1));
    const auto finite = hn::Lt(hn::Abs(x), infinity<R>());
    return hn::ConvertTo(Whole(), hn::IfThenElse(finite, inside, hn::Set(kTag, kBins)));
  }

  // As agreement().
  static HWY_INLINE Vec<R> agreement_of(Vec<R> a, Vec<R> b) {
    const auto zero = hn::Zero(kTag);
    const auto differ = hn::Or(hn::Xor(hn::Gt(a, zero), hn::Gt(b, zero)),
                               hn::Xor(hn::Lt(a, zero), hn::Lt(b, zero)));
    const auto sizes = hn::Add(hn::Abs(a), hn::Abs(b));
    return hn::IfThenElse(hn::IsNaN(sizes), sizes, hn::IfThenZeroElse(differ, hn::Set(kTag, 1)));
  }

  HWY_INLINE void derive(const AdamTerms<R>& terms, Vec<R> first, Vec<R> second, Vec<R> gradient,
                         std::size_t at) {
    const auto mean = hn::Mul(first, hn::Set(kTag, terms.first));
    const auto root = hn::Mul(hn::Sqrt(second), hn::Set(kTag, terms.second));
    const auto update = hn::Div(mean, hn::Add(root, hn::Set(kTag, terms.epsilon)));
    const auto ratio = hn::Div(mean, root);
    hn::Store(first, kTag, &values_[Kind::exp_avg][at]);
    hn::Store(second, kTag, &values_[Kind::exp_avg_sq][at]);
    hn::Store(update, kTag, &values_[Kind::update][at]);
    hn::Store(ratio, kTag, &values_[Kind::ratio][at]);
    hn::Store(agreement_of(gradient, first), kTag, &values_[Kind::direction][at]);
    hn::Store(hn::Add(hn::ShiftLeft<5>(bins_of(update)), bins_of(ratio)), Whole(), &pairs_[at]);
  }

  MomentStatistics& into_;
  std::array<Tally<R>, Kind::kinds> tallies_;
  alignas(64) std::array<std::array<R, kBlock>, Kind::kinds> values_;
  alignas(64) std::array<hn::TFromD<Whole>, kBlock> pairs_;
  std::array<std::array<std::uint32_t, kCopies>, kSide * kSide> counts_{};
};

}  // namespace brigade::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
#endif
