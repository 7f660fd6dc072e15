// Updates weights and measures moments: either alone, or both in one pass. Highway compiles this
// file once per instruction set and picks one at run time.
#include "kernels/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/update.cpp"
#include <hwy/foreach_target.h>

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include <algorithm>
#include <cstring>

#include "kernels/cpu/moments-inl.h"
#include "kernels/cpu/update.h"

HWY_BEFORE_NAMESPACE();
namespace brigade::cpu::HWY_NAMESPACE {

#if HWY_TARGET == HWY_SCALAR || HWY_TARGET == HWY_EMU128

std::size_t update_vectors(const Update& /*job*/, MomentStatistics* /*figures*/, double /*eps*/,
                           Journal* /*journal*/) {
  return 0;
}

#else

// What of a job is tested inside the loop. Adam in plain fp32 gets a loop without those tests.
template <class R, bool kPlainAdam>
class Updater {
 public:
  static constexpr std::size_t kStep = MomentTally<R>::kStep;

  HWY_INLINE explicit Updater(const Update& job) : job_(job), terms_(job.terms.as<R>()) {}

  HWY_INLINE void prefetch(std::size_t at) const {
    prefetch(job_.weights, type(job_.type), at);
    prefetch(job_.gradient, type(job_.gradient_type), at);
    prefetch(job_.first, type(job_.state_type), at);
    prefetch(job_.second, type(job_.state_type), at);
    if (has(job_.largest)) prefetch(job_.largest, job_.state_type, at);
    if (has(job_.master)) prefetch(job_.master, DType::fp32, at);
  }

  // As Journal::save(). A call for each block would keep the loop from running ahead of the memory.
  HWY_INLINE void save(Journal& journal, const Update& job, std::size_t at) const {
    if (at + Journal::kBlock > job_.count) return journal.save(job, at);
    Journal::Block& block = journal.spare();
    const auto copy = [&](std::size_t i, const void* array, DType of) HWY_ATTR {
      const hn::ScalableTag<std::uint8_t> tag;
      const auto* values = static_cast<const std::uint8_t*>(array) + at * size_of(of);
      for (std::size_t byte = 0; byte < Journal::kBlock * size_of(of); byte += hn::Lanes(tag)) {
        hn::StoreU(hn::LoadU(tag, values + byte), tag, block[i].data() + byte);
      }
    };
    if (kPlainAdam || job_.first != nullptr) copy(0, job_.first, type(job_.state_type));
    if (kPlainAdam || job_.second != nullptr) copy(1, job_.second, type(job_.state_type));
    if (has(job_.largest)) copy(2, job_.largest, job_.state_type);
    if (has(job_.master)) copy(3, job_.master, DType::fp32);
    journal.commit(at);
  }

  // As apply(), for one step of the loop.
  HWY_INLINE void update(std::size_t at) const {
    const DType state = type(job_.state_type);
    Pair<R> weight = load_as<R>(job_.weights, type(job_.type), at);
    if (has(job_.master)) {
      const Pair<R> master = load_as<R>(job_.master, DType::fp32, at);
      const Pair<R> rounded = round_to(job_.type, master);
      weight = {hn::IfThenElse(hn::Eq(rounded.a, weight.a), master.a, weight.a),
                hn::IfThenElse(hn::Eq(rounded.b, weight.b), master.b, weight.b)};
    }
    Pair<R> gradient = load_as<R>(job_.gradient, type(job_.gradient_type), at) * terms_.factor;
    if (terms_.l2 != 0) gradient = gradient + weight * terms_.l2;
    Pair<R> step = gradient;
    if (kPlainAdam || job_.formula != Formula::sgd) {
      step = lerp(load_as<R>(job_.first, state, at), gradient);
      store_as(step, job_.first, state, at);
      if (!kPlainAdam && job_.formula == Formula::muon) step = load_as<R>(job_.second, state, at);
    } else if (job_.first != nullptr) {
      const Pair<R> first =
          load_as<R>(job_.first, state, at) * terms_.first_keep + gradient * terms_.first_gain;
      store_as(first, job_.first, state, at);
      step = terms_.nesterov ? gradient + first * terms_.first_keep : first;
    }
    if (kPlainAdam || job_.formula == Formula::adam) {
      Pair<R> second = load_as<R>(job_.second, state, at) * terms_.second_keep +
                       gradient * terms_.second_gain * gradient;
      store_as(second, job_.second, state, at);
      if (has(job_.largest)) {
        const Pair<R> largest = load_as<R>(job_.largest, state, at);
        second = {hn::IfThenElse(hn::Le(second.a, largest.a), largest.a, second.a),
                  hn::IfThenElse(hn::Le(second.b, largest.b), largest.b, second.b)};
        store_as(second, job_.largest, state, at);
      }
      step = {adam(step.a, second.a), adam(step.b, second.b)};
    }
    weight = weight * terms_.decay + step * -terms_.rate;
    store_as(weight, job_.weights, type(job_.type), at);
    if (job_.copy != nullptr) {
      store_as(job_.copies_direction ? step : weight, job_.copy, type(job_.type), at);
    }
    if (has(job_.master)) store_as(weight, job_.master, DType::fp32, at);
  }

 private:
  static HWY_INLINE DType type(DType given) { return kPlainAdam ? DType::fp32 : given; }
  static HWY_INLINE bool has(const void* array) { return !kPlainAdam && array != nullptr; }

  // One block ahead, which may lie past the array, where no pointer may.
  static HWY_INLINE void prefetch(const void* array, DType type, std::size_t at) {
    if (!kPlainAdam && array == nullptr) return;
    const std::size_t size = size_of(type);
    const auto step =
        reinterpret_cast<std::uintptr_t>(array) + (at + MomentTally<R>::kBlock) * size;
    for (std::size_t byte = 0; byte < kStep * size; byte += 64) {
      hwy::Prefetch(reinterpret_cast<const char*>(step + byte));
    }
  }

  static HWY_INLINE Pair<R> fma(Pair<R> x, R factor, Pair<R> term) {
    const auto by = hn::Set(Tag<R>(), factor);
    return {hn::MulAdd(x.a, by, term.a), hn::MulAdd(x.b, by, term.b)};
  }

  HWY_INLINE Pair<R> lerp(Pair<R> first, Pair<R> gradient) const {
    const Pair<R> gap{hn::Sub(gradient.a, first.a), hn::Sub(gradient.b, first.b)};
    const R gain = terms_.first_gain;
    return gain < R(0.5) ? fma(gap, gain, first) : fma(gap, gain - 1, gradient);
  }

  HWY_INLINE Vec<R> adam(Vec<R> first, Vec<R> second) const {
    const Tag<R> tag;
    const auto root = hn::Mul(hn::Sqrt(second), hn::Set(tag, terms_.adam.second));
    return hn::Div(hn::Mul(first, hn::Set(tag, terms_.adam.first)),
                   hn::Add(root, hn::Set(tag, terms_.adam.epsilon)));
  }

  const Update job_;  // a copy, which no store can change
  const UpdateTerms<R> terms_;
};

template <class R, bool kPlainAdam = false>
std::size_t update_in(const Update& job, MomentStatistics* figures, double eps, Journal* journal) {
  const Updater<R, kPlainAdam> updater(job);
  static_assert(Journal::kBlock % Updater<R, kPlainAdam>::kStep == 0);
  const std::size_t count = job.count - job.count % updater.kStep;
  if (figures == nullptr) {
    for (std::size_t at = 0; at < count; at += updater.kStep) {
      updater.prefetch(at);
      if (journal != nullptr && at % Journal::kBlock == 0) updater.save(*journal, job, at);
      updater.update(at);
    }
    return count;
  }
  MomentTally<R> tally(*figures, eps);
  for (std::size_t begin = 0; begin < count; begin += tally.kBlock) {
    const std::size_t end = std::min(begin + tally.kBlock, count);
    for (auto at = begin; at < end && job.formula != Formula::none; at += updater.kStep) {
      if (journal != nullptr && at % Journal::kBlock == 0) updater.save(*journal, job, at);
      updater.update(at);
    }
    tally.add(job, begin, end, [&](std::size_t at) HWY_ATTR { updater.prefetch(at); });
  }
  tally.finish(job, count);
  return count;
}

// What a rank does with a peer's direction, in a loop with no tests.
std::size_t follow_direction(const Update& job) {
  constexpr std::size_t kStep = MomentTally<float>::kStep;
  const UpdateTerms<float> terms = job.terms.as<float>();
  auto* const weights = static_cast<float*>(job.weights);
  const void* const direction = job.gradient;
  const std::size_t count = job.count - job.count % kStep;
  for (std::size_t at = 0; at < count; at += kStep) {
    store_as(load_as<float>(weights, DType::fp32, at) * terms.decay +
                 load_as<float>(direction, DType::fp32, at) * -terms.rate,
             weights, DType::fp32, at);
  }
  return count;
}

// Does as many leading elements as suit the vectors, and returns their number.
std::size_t update_vectors(const Update& job, MomentStatistics* figures, double eps,
                           Journal* journal) {
  using enum DType;
  if (job.state_type == fp64) {
    const bool alike = job.gradient == nullptr || job.gradient_type == fp64;
    return alike ? update_in<double>(job, figures, eps, journal) : 0;
  }
  if (job.formula == Formula::adam && job.type == fp32 && job.gradient_type == fp32 &&
      job.state_type == fp32 && job.largest == nullptr) {
    return update_in<float, true>(job, figures, eps, journal);
  }
  if (job.formula == Formula::sgd && job.type == fp32 && job.gradient_type == fp32 &&
      job.first == nullptr && job.copy == nullptr && job.terms.factor == 1 && job.terms.l2 == 0) {
    return follow_direction(job);
  }
  return update_in<float>(job, figures, eps, journal);
}

#endif

}  // namespace brigade::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace brigade::cpu {

HWY_EXPORT(update_vectors);

namespace {

// Counts of this many elements fit 32 bits.
constexpr std::size_t kMostCounted = std::size_t{1} << 30;

template <class R>
void update_scalars(const Update& job, std::size_t begin, Journal* journal) {
  const UpdateTerms<R> terms = job.terms.as<R>();
  for (std::size_t at = begin; at < job.count; ++at) {
    if (journal != nullptr && at % Journal::kBlock == 0) journal->save(job, at);
    const auto get = [at](const void* array, DType type) {
      return array != nullptr ? element_of<R>(array, type, at) : 0;
    };
    const auto put = [at](R value, void* array, DType type) {
      if (array == nullptr) return;
      with_type(type, [&]<class T>(T) { static_cast<T*>(array)[at] = narrow<T>(value); });
    };
    Element<R> x{get(job.weights, job.type),       get(job.gradient, job.gradient_type),
                 get(job.first, job.state_type),   get(job.second, job.state_type),
                 get(job.largest, job.state_type), get(job.master, DType::fp32)};
    const R direction = apply(job, terms, x);
    put(x.weight, job.weights, job.type);
    put(job.copies_direction ? direction : x.weight, job.copy, job.type);
    put(x.weight, job.master, DType::fp32);
    put(x.first, job.first, job.state_type);
    put(x.second, job.second, job.state_type);
    put(x.largest, job.largest, job.state_type);
  }
}

template <class R>
void measure_scalars(const Update& job, std::size_t begin, MomentStatistics& figures, double eps) {
  using enum MomentStatistics::Kind;
  constexpr std::size_t kTile = 256;
  constexpr DType real = std::is_same_v<R, double> ? DType::fp64 : DType::fp32;
  std::array<std::array<R, kTile>, 3> derived;
  for (; begin < job.count; begin += kTile) {
    const Update tile = job.part(begin, std::min(kTile, job.count - begin));
    const Moments moments{tile.first,    tile.second,        tile.state_type,
                          tile.gradient, tile.gradient_type, tile.count};
    derive_elements({moments, derived[0].data(), derived[1].data(), derived[2].data()},
                    job.terms.adam.as<R>(), 0, 1, [&](int bin) {
                      ++(bin < kBins ? figures.updates[bin] : figures.ratios[bin - kBins]);
                    });
    measure(tile.first, tile.state_type, tile.count, {&figures.of[exp_avg], eps});
    measure(tile.second, tile.state_type, tile.count, {&figures.of[exp_avg_sq], eps});
    measure(derived[0].data(), real, tile.count, {&figures.of[update], eps});
    measure(derived[1].data(), real, tile.count, {&figures.of[ratio], eps});
    if (tile.gradient == nullptr) continue;
    measure(derived[2].data(), real, tile.count, {&figures.of[direction], eps});
  }
}

template <class R>
void run(const Update& whole, MomentStatistics* figures, double eps, Journal* journal) {
  for (std::size_t at = 0; at < whole.count; at += kMostCounted) {
    Update job = whole.part(at, std::min(kMostCounted, whole.count - at));
    if (whole.copy != nullptr) job.copy = static_cast<char*>(whole.copy) + at * size_of(job.type);
    const std::size_t done = HWY_DYNAMIC_DISPATCH(update_vectors)(job, figures, eps, journal);
    if (job.formula != Formula::none) update_scalars<R>(job, done, journal);
    if (figures != nullptr) measure_scalars<R>(job, done, *figures, eps);
  }
}

void run(const Update& job, MomentStatistics* figures, double eps, Journal* journal = nullptr) {
  (job.state_type == DType::fp64 ? run<double> : run<float>)(job, figures, eps, journal);
}

// Calls `copy` with the index, the address and the bytes of a block of each array of the state.
template <class Copy>
void for_each_array(const Update& job, std::size_t at, const Copy& copy) {
  const std::size_t count = std::min(Journal::kBlock, job.count - at);
  const std::array arrays{job.first, job.second, job.largest, job.master};
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    const std::size_t size = size_of(i == 3 ? DType::fp32 : job.state_type);
    if (arrays[i] != nullptr) copy(i, static_cast<std::byte*>(arrays[i]) + at * size, count * size);
  }
}

}  // namespace

void Journal::save(const Update& job, std::size_t at) {
  for_each_array(job, at, [&](std::size_t i, const std::byte* values, std::size_t bytes) {
    std::memcpy(spare()[i].data(), values, bytes);
  });
  commit(at);
}

std::size_t Journal::undo(std::uint64_t mark, const Update& job, std::uint64_t start) const {
  if (mark / 2 <= start) return 0;
  const std::size_t at = mark / 2 - 1 - start;
  if (at >= job.count) return job.count;
  for_each_array(job, at, [&](std::size_t i, std::byte* values, std::size_t bytes) {
    std::memcpy(values, saved_[mark & 1][i].data(), bytes);
  });
  return at;
}

void update(const Update& job, MomentStatistics* figures, double eps, Journal* journal) {
  if (job.formula != Formula::none) {
    run(job, job.formula == Formula::adam ? figures : nullptr, eps, journal);
  } else if (job.copy != nullptr) {
    pack({job.weights, job.type, job.copy, job.type, job.count});
  }
}

MomentStatistics measure(const Moments& moments, double eps) {
  MomentStatistics figures;
  run({.gradient_type = moments.gradient_type,
       .state_type = moments.type,
       .count = moments.count,
       .gradient = moments.gradient,
       .first = const_cast<void*>(moments.exp_avg),
       .second = const_cast<void*>(moments.exp_avg_sq),
       .terms = {.adam = moments.terms<double>()}},
      &figures, eps);
  return figures;
}

}  // namespace brigade::cpu
#endif
