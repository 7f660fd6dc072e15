// How each number type moves between memory and vectors. Highway includes this once per target.
#if defined(BRIGADE_FORMATS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BRIGADE_FORMATS_INL_H
#undef BRIGADE_FORMATS_INL_H
#else
#define BRIGADE_FORMATS_INL_H
#endif

#include <hwy/highway.h>

#include "kernels/number.h"

#if HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128
HWY_BEFORE_NAMESPACE();
namespace brigade::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

template <class T>
using Tag = hn::ScalableTag<T>;
template <class T>
using Vec = hn::Vec<Tag<T>>;
template <class T>
constexpr std::size_t kLanes = hn::MaxLanes(Tag<T>());

// A step of a loop handles two vectors of reals, which fill one vector of a 16-bit type.
template <class R>
struct Pair {
  Vec<R> a;
  Vec<R> b;
};

template <class R>
HWY_INLINE Pair<R> operator+(Pair<R> x, Pair<R> y) {
  return {hn::Add(x.a, y.a), hn::Add(x.b, y.b)};
}
template <class R>
HWY_INLINE Pair<R> operator*(Pair<R> x, Pair<R> y) {
  return {hn::Mul(x.a, y.a), hn::Mul(x.b, y.b)};
}
template <class R>
HWY_INLINE Pair<R> operator*(Pair<R> x, R factor) {
  return x * Pair<R>{hn::Set(Tag<R>(), factor), hn::Set(Tag<R>(), factor)};
}

template <class T>
HWY_INLINE void put(Vec<T> value, T* to, bool streaming) {
  if (streaming) {
    hn::Stream(value, Tag<T>(), to);
  } else {
    hn::StoreU(value, Tag<T>(), to);
  }
}

// A format has `Raw`, which is a step's elements as memory holds them, and four operations on it.
template <class T>
struct Plain {
  using Element = T;
  using Raw = Pair<T>;

  static HWY_INLINE Raw load(const T* from) {
    return {hn::LoadU(Tag<T>(), from), hn::LoadU(Tag<T>(), from + kLanes<T>)};
  }
  static HWY_INLINE void store(Raw raw, T* to, bool streaming) {
    put(raw.a, to, streaming);
    put(raw.b, to + kLanes<T>, streaming);
  }
  static HWY_INLINE Pair<T> widen(Raw raw) { return raw; }
  static HWY_INLINE Raw narrow(Pair<T> values) { return values; }
};

template <class T>
struct Short {
  using Element = T;
  using Raw = Vec<std::uint16_t>;
  static constexpr Tag<std::uint16_t> kShorts{};
  static constexpr hn::Half<Tag<std::uint16_t>> kHalfOfShorts{};
  static constexpr Tag<std::uint32_t> kWords{};
  static constexpr Tag<float> kFloats{};

  static HWY_INLINE Raw load(const T* from) { return hn::LoadU(kShorts, &from->bits); }
  static HWY_INLINE void store(Raw raw, T* to, bool streaming) { put(raw, &to->bits, streaming); }
};

struct Fp16 : Short<Half> {
  static constexpr hn::Rebind<hwy::float16_t, Tag<float>> kHalves{};

  static HWY_INLINE Pair<float> widen(Raw raw) {
    return {hn::PromoteTo(kFloats, hn::BitCast(kHalves, hn::LowerHalf(kHalfOfShorts, raw))),
            hn::PromoteTo(kFloats, hn::BitCast(kHalves, hn::UpperHalf(kHalfOfShorts, raw)))};
  }
  // Every target that is compiled has an instruction for this, which rounds to nearest even.
  static HWY_INLINE Raw narrow(Pair<float> values) {
    return hn::Combine(kShorts, hn::BitCast(kHalfOfShorts, hn::DemoteTo(kHalves, values.b)),
                       hn::BitCast(kHalfOfShorts, hn::DemoteTo(kHalves, values.a)));
  }
};

// Leaves the nearest bf16 in the upper half of each lane. Highway's own conversion truncates.
HWY_INLINE Vec<std::uint32_t> round_upper_half(Vec<float> value) {
  const Tag<std::uint32_t> words;
  const auto bits = hn::BitCast(words, value);
  const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(words, 1));
  return hn::Add(hn::Add(bits, hn::Set(words, 0x7fff)), odd);
}

struct Bf16 : Short<BFloat> {
  static HWY_INLINE Pair<float> widen(Raw raw) {
    const auto a = hn::PromoteTo(kWords, hn::LowerHalf(kHalfOfShorts, raw));
    const auto b = hn::PromoteTo(kWords, hn::UpperHalf(kHalfOfShorts, raw));
    return {hn::BitCast(kFloats, hn::ShiftLeft<16>(a)), hn::BitCast(kFloats, hn::ShiftLeft<16>(b))};
  }
  static HWY_INLINE Raw narrow(Pair<float> values) {
    return hn::ConcatOdd(kShorts, round(values.b), round(values.a));
  }

 private:
  // Rounding could carry a NaN's payload into infinity or zero.
  static HWY_INLINE Raw round(Vec<float> value) {
    const auto quiet = hn::Or(hn::BitCast(kWords, value), hn::Set(kWords, 0x00400000));
    const auto nan = hn::RebindMask(kWords, hn::IsNaN(value));
    return hn::BitCast(kShorts, hn::IfThenElse(nan, quiet, round_upper_half(value)));
  }
};

// For bf16 in and out. The order of lanes is then free, and parting even elements from odd ones
// needs no shuffle. NaNs need no care either: one that came from bf16 has an empty lower half.
struct Bf16ToItself : Short<BFloat> {
  static HWY_INLINE Pair<float> widen(Raw raw) {
    const auto words = hn::BitCast(kWords, raw);
    return {hn::BitCast(kFloats, hn::ShiftLeft<16>(words)),
            hn::BitCast(kFloats, hn::And(words, hn::Set(kWords, 0xffff0000)))};
  }
  static HWY_INLINE Raw narrow(Pair<float> values) {
    const auto even = hn::ShiftRight<16>(round_upper_half(values.a));
    const auto odd = round_upper_half(values.b);
    return hn::BitCast(kShorts, hn::OrAnd(even, odd, hn::Set(kWords, 0xffff0000)));
  }
};

// To a 16-bit type and back. fp64 stands for no rounding.
HWY_INLINE Pair<double> round_to(DType /*type*/, Pair<double> x) { return x; }
HWY_INLINE Pair<float> round_to(DType type, Pair<float> x) {
  if (HWY_LIKELY(type == DType::fp64)) return x;
  return type == DType::fp16 ? Fp16::widen(Fp16::narrow(x)) : Bf16::widen(Bf16::narrow(x));
}

// A step's elements of an array whose type is known only at run time. If R is double, it is fp64.
template <class R>
HWY_INLINE Pair<R> load_as(const void* array, [[maybe_unused]] DType type, std::size_t at) {
  if constexpr (std::is_same_v<R, float>) {
    if (type == DType::bf16) return Bf16::widen(Bf16::load(static_cast<const BFloat*>(array) + at));
    if (type == DType::fp16) return Fp16::widen(Fp16::load(static_cast<const Half*>(array) + at));
  }
  return Plain<R>::load(static_cast<const R*>(array) + at);
}

template <class R>
HWY_INLINE void store_as(Pair<R> x, void* array, [[maybe_unused]] DType type, std::size_t at) {
  if constexpr (std::is_same_v<R, float>) {
    if (type == DType::bf16)
      return Bf16::store(Bf16::narrow(x), static_cast<BFloat*>(array) + at, false);
    if (type == DType::fp16)
      return Fp16::store(Fp16::narrow(x), static_cast<Half*>(array) + at, false);
  }
  Plain<R>::store(x, static_cast<R*>(array) + at, false);
}

}  // namespace brigade::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
#endif
