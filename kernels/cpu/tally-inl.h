// Statistics at the price of seven instructions a vector. Highway includes this once per target.
//
// A block is tallied in the data's own precision, as if every value were finite. It is short enough
// that an fp32 sum stays within 1e-6. Its sum of squares then tells whether that was sound: it is
// finite unless there was a NaN, an infinity or an overflow, and large unless squares underflowed.
// An unsound block is read again from the cache, with care and in fp64.
#if defined(BRIGADE_TALLY_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BRIGADE_TALLY_INL_H
#undef BRIGADE_TALLY_INL_H
#else
#define BRIGADE_TALLY_INL_H
#endif

#include <hwy/highway.h>

#include <limits>

#include "kernels/cpu/formats-inl.h"
#include "kernels/cpu/kernels.h"

#if HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128
HWY_BEFORE_NAMESPACE();
namespace brigade::cpu::HWY_NAMESPACE {

constexpr std::size_t kStepsInBlock = 16;

template <class R>
HWY_INLINE Vec<R> infinity() {
  return hn::Set(Tag<R>(), std::numeric_limits<R>::infinity());
}

template <class R>
struct Block {
  Vec<R> min;
  Vec<R> max;
  Vec<R> sum;
  Vec<R> squares;
  std::size_t zeros;

  static HWY_INLINE Block empty() {
    return {infinity<R>(), hn::Neg(infinity<R>()), hn::Zero(Tag<R>()), hn::Zero(Tag<R>()), 0};
  }

  HWY_INLINE void add(Pair<R> x, Vec<R> zero_bound) { add(x, x, zero_bound); }
  // For values that are often too small to square: `scaled` is `x` times a power of two.
  HWY_INLINE void add(Pair<R> x, Pair<R> scaled, Vec<R> zero_bound) {
    min = hn::Min(min, hn::Min(x.a, x.b));
    max = hn::Max(max, hn::Max(x.a, x.b));
    sum = hn::Add(sum, hn::Add(x.a, x.b));
    squares = hn::MulAdd(scaled.a, scaled.a, hn::MulAdd(scaled.b, scaled.b, squares));
    zeros += hn::CountTrue(Tag<R>(), hn::Lt(hn::Abs(x.a), zero_bound)) +
             hn::CountTrue(Tag<R>(), hn::Lt(hn::Abs(x.b), zero_bound));
  }

  HWY_INLINE bool sound() const {
    const Tag<R> tag;
    if (!hn::AllTrue(tag, hn::Lt(squares, infinity<R>()))) return false;
    return !hn::AllFalse(tag, hn::Gt(squares, hn::Set(tag, R{0x1p-100}))) ||
           hn::AllTrue(tag, hn::Eq(hn::Or(min, max), hn::Zero(tag)));
  }
};

HWY_INLINE Pair<double> to_doubles(Vec<float> x) {
  const hn::Half<Tag<float>> half;
  return {hn::PromoteTo(Tag<double>(), hn::LowerHalf(half, x)),
          hn::PromoteTo(Tag<double>(), hn::UpperHalf(half, x))};
}

// The blocks of one call.
template <class R>
class Tally {
 public:
  HWY_INLINE explicit Tally(Probe probe)
      : bound_(hn::Set(Tag<R>(), probe.into != nullptr ? zero_bound<R>(probe.eps) : 0)),
        min_(infinity<R>()),
        max_(hn::Neg(infinity<R>())),
        sum_(hn::Zero(Tag<double>())),
        squares_(hn::Zero(Tag<double>())),
        into_(probe.into) {}

  HWY_INLINE Vec<R> bound() const { return bound_; }

  // `data` holds the `count` elements that went into `block`, which were multiplied by `scale`
  // before they were squared.
  template <class Format>
  HWY_INLINE void add(const Block<R>& block, const typename Format::Element* data,
                      std::size_t count, double scale = 1) {
    if (HWY_UNLIKELY(!block.sound())) return add_with_care<Format>(data, count);
    min_ = hn::Min(min_, block.min);
    max_ = hn::Max(max_, block.max);
    sum_ = hn::Add(sum_, fold(block.sum));
    squares_ =
        hn::MulAdd(fold(block.squares), hn::Set(Tag<double>(), 1 / (scale * scale)), squares_);
    zeros_ += block.zeros;
  }

  HWY_INLINE void finish(std::size_t count) const {
    into_->merge({.min = hn::GetLane(hn::MinOfLanes(Tag<R>(), min_)),
                  .max = hn::GetLane(hn::MaxOfLanes(Tag<R>(), max_)),
                  .sum = hn::GetLane(hn::SumOfLanes(Tag<double>(), sum_)),
                  .sum_of_squares = hn::GetLane(hn::SumOfLanes(Tag<double>(), squares_)),
                  .count = count,
                  .zeros = zeros_,
                  .nans = nans_,
                  .infs = infs_});
  }

 private:
  static HWY_INLINE Vec<double> fold(Vec<double> x) { return x; }
  static HWY_INLINE Vec<double> fold(Vec<float> x) {
    const Pair<double> halves = to_doubles(x);
    return hn::Add(halves.a, halves.b);
  }

  template <class Format>
  HWY_NOINLINE void add_with_care(const typename Format::Element* data, std::size_t count) {
    for (std::size_t at = 0; at < count; at += 2 * kLanes<R>) {
      const Pair<R> x = Format::widen(Format::load(data + at));
      add_with_care(x.a);
      add_with_care(x.b);
    }
  }

  HWY_INLINE void add_with_care(Vec<R> x) {
    const Tag<R> tag;
    const auto finite = hn::Lt(hn::Abs(x), infinity<R>());
    min_ = hn::Min(min_, hn::IfThenElse(finite, x, min_));
    max_ = hn::Max(max_, hn::IfThenElse(finite, x, max_));
    zeros_ += hn::CountTrue(tag, hn::Lt(hn::Abs(x), bound_));
    nans_ += hn::CountTrue(tag, hn::IsNaN(x));
    infs_ += hn::CountTrue(tag, hn::Eq(hn::Abs(x), infinity<R>()));
    add_to_sums(hn::IfThenElseZero(finite, x));
  }

  HWY_INLINE void add_to_sums(Vec<double> x) {
    sum_ = hn::Add(sum_, x);
    squares_ = hn::MulAdd(x, x, squares_);
  }
  HWY_INLINE void add_to_sums(Vec<float> x) {
    const Pair<double> halves = to_doubles(x);
    add_to_sums(halves.a);
    add_to_sums(halves.b);
  }

  Vec<R> bound_;
  Vec<R> min_;
  Vec<R> max_;
  Vec<double> sum_;
  Vec<double> squares_;
  std::uint64_t zeros_ = 0;
  std::uint64_t nans_ = 0;
  std::uint64_t infs_ = 0;
  Statistics* into_;
};

}  // namespace brigade::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
#endif
