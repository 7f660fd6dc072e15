// A pass without vectors: for the ends of arrays, casts from and to fp64, and old processors.
#include <algorithm>
#include <array>
#include <cmath>

#include "kernels/cpu/pass.h"
#include "kernels/number.h"

namespace brigade::cpu {
namespace {

// Each stage runs over a tile, so that the choice of type stays out of the loops.
constexpr std::size_t kTile = 256;

template <class T>
void tally(std::span<const T> values, Probe probe) {
  if (probe.into == nullptr) return;
  Statistics found{.count = values.size()};
  for (const T value : values) {
    const double x = widen(value);
    if (std::isfinite(x)) {
      found.min = std::min(found.min, x);
      found.max = std::max(found.max, x);
      found.sum += x;
      found.sum_of_squares += x * x;
      found.zeros += std::abs(x) < probe.eps ? 1 : 0;
    } else {
      ++(std::isnan(x) ? found.nans : found.infs);
    }
  }
  probe.into->merge(found);
}

template <class R>
void round_to(DType type, std::span<R> values) {
  if (type == DType::fp64) return;
  with_type(type, [&]<class T>(T) {
    for (R& value : values) value = static_cast<R>(widen(narrow<T>(value)));
  });
}

template <class R>
void load(const Pass& pass, std::size_t input, std::size_t at, std::span<R> values) {
  with_type(pass.input_type, [&]<class T>(T) {
    const T* source = static_cast<const T*>(pass.inputs[input]) + at;
    for (R& value : values) value = static_cast<R>(widen(*source++));
  });
  if (input == pass.own) tally<R>(values, pass.local);
  round_to(pass.wire, values);
}

template <class R>
void store(const Pass& pass, std::size_t at, std::span<const R> values) {
  with_type(pass.output_type, [&]<class T>(T) {
    std::array<T, kTile> result;
    std::ranges::transform(values, result.begin(), narrow<T, R>);
    tally<T>({result.data(), values.size()}, pass.reduced);
    for (void* output : pass.outputs) {
      std::copy_n(result.data(), values.size(), static_cast<T*>(output) + at);
    }
  });
}

template <class R>
void run(const Pass& pass, std::size_t first) {
  const Divisor<R> divisor(pass.divisor);
  std::array<R, kTile> totals;
  std::array<R, kTile> terms;
  for (std::size_t at = first; at < pass.count; at += kTile) {
    const std::span<R> total(totals.data(), std::min(kTile, pass.count - at));
    load(pass, 0, at, total);
    for (std::size_t input = 1; input < pass.inputs.size(); ++input) {
      load<R>(pass, input, at, {terms.data(), total.size()});
      for (std::size_t i = 0; i < total.size(); ++i) total[i] += terms[i];
    }
    for (R& value : total) value = divisor.divide(value);
    round_to(pass.wire, total);
    store<R>(pass, at, total);
  }
}

void copy(const Pass& pass, std::size_t first) {
  with_type(pass.input_type, [&]<class T>(T) {
    const std::span values(static_cast<const T*>(pass.inputs[0]) + first, pass.count - first);
    tally(values, pass.local);
    for (void* output : pass.outputs) std::ranges::copy(values, static_cast<T*>(output) + first);
  });
}

}  // namespace

void run_scalars(const Pass& pass, std::size_t first) {
  if (pass.verbatim) {
    copy(pass, first);
  } else if (pass.input_type == DType::fp64) {
    run<double>(pass, first);
  } else {
    run<float>(pass, first);
  }
}

}  // namespace brigade::cpu
