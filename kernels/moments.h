// What Adam's moments say of one element, for the host and for CUDA kernels alike.
#pragma once

#include <cstddef>

#include "kernels/number.h"

namespace brigade {

// The constants of one step, which turn Adam's moments into its update.
template <class R>
struct AdamTerms {
  R first = 1;   // 1 / (1 - beta1^step)
  R second = 1;  // 1 / sqrt(1 - beta2^step)
  R epsilon = 0;

  template <class To>
  BRIGADE_HOST_DEVICE AdamTerms<To> as() const {
    return {To(first), To(second), To(epsilon)};
  }

  BRIGADE_HOST_DEVICE R update(R exp_avg, R exp_avg_sq) const {
    return exp_avg * first / (std::sqrt(exp_avg_sq) * second + epsilon);
  }

  BRIGADE_HOST_DEVICE void derive(R exp_avg, R exp_avg_sq, R& step, R& ratio) const {
    step = update(exp_avg, exp_avg_sq);
    ratio = exp_avg * first / (std::sqrt(exp_avg_sq) * second);
  }
};

// Adam's moments for a run of a parameter's elements, with the constants of the latest step.
struct Moments {
  const void* exp_avg = nullptr;
  const void* exp_avg_sq = nullptr;
  DType type{};
  const void* gradient = nullptr;  // may be null; fp64 only if the moments are
  DType gradient_type{};
  std::size_t count = 0;
  double first_correction = 1;   // 1 - beta1^step
  double second_correction = 1;  // 1 - beta2^step
  double epsilon = 0;

  template <class R>
  AdamTerms<R> terms() const {
    return {R(1 / first_correction), R(1 / std::sqrt(second_correction)), R(epsilon)};
  }

  Moments part(std::size_t first, std::size_t size) const {
    const auto advance = [first](const void* data, DType of) -> const void* {
      return data == nullptr ? nullptr : static_cast<const std::byte*>(data) + first * size_of(of);
    };
    Moments result = *this;
    result.exp_avg = advance(exp_avg, type);
    result.exp_avg_sq = advance(exp_avg_sq, type);
    result.gradient = advance(gradient, gradient_type);
    result.count = size;
    return result;
  }
};

// 1 if the signs are equal, where zero has a sign of its own; otherwise 0; and NaN for a NaN.
template <class R>
BRIGADE_HOST_DEVICE R agreement(R a, R b) {
  const R sign_of_a = (a > 0 ? R{1} : R{0}) - (a < 0 ? R{1} : R{0});
  const R sign_of_b = (b > 0 ? R{1} : R{0}) - (b < 0 ? R{1} : R{0});
  const R same = sign_of_a == sign_of_b ? R{1} : R{0};
  // Not |a| + |b| >= 0, which CUDA 13.0's assembler takes to be always true.
  return std::isnan(std::fabs(a) + std::fabs(b)) ? R{NAN} : same;
}

// Bins are 0.1 wide and centred on -1.5, -1.4, ..., 1.5, and the outer two have no outer edge. So
// the commonest values, which are 0 and the first step's 1 and -1, lie on no edge.
constexpr int kBins = 31;

// The index of a value's bin, or kBins for a value that is not finite.
template <class R>
BRIGADE_HOST_DEVICE int bin_of(R value) {
  R place = value * 10 + R{kBins} / 2;
  place = place > 0 ? place : 0;
  place = place < kBins - 1 ? place : kBins - 1;
  return static_cast<int>(std::fabs(value) < R{INFINITY} ? place : kBins);
}

// Writes out the derived values of each element, in Real<> of the moments' type.
struct DeriveJob {
  Moments moments;
  void* updates = nullptr;
  void* ratios = nullptr;
  void* directions = nullptr;  // written only if there is a gradient
  // kBins counts of updates and then as many of ratios. The job adds to these counts.
  std::uint64_t* histograms = nullptr;
};

template <class R>
BRIGADE_HOST_DEVICE R element_of(const void* data, DType type, std::size_t at) {
  if (type == DType::fp32) return static_cast<R>(static_cast<const float*>(data)[at]);
  if (type == DType::fp64) return static_cast<R>(static_cast<const double*>(data)[at]);
  return type == DType::fp16 ? widen(static_cast<const Half*>(data)[at])
                             : widen(static_cast<const BFloat*>(data)[at]);
}

// Derives the elements first, first + stride, ..., and calls `count` with indices into
// `histograms`.
template <class R, class Count>
BRIGADE_HOST_DEVICE void derive_elements(const DeriveJob& job, const AdamTerms<R>& terms,
                                         std::size_t first, std::size_t stride, Count count) {
  const Moments& moments = job.moments;
  for (std::size_t at = first; at < moments.count; at += stride) {
    const R exp_avg = element_of<R>(moments.exp_avg, moments.type, at);
    R update;
    R ratio;
    terms.derive(exp_avg, element_of<R>(moments.exp_avg_sq, moments.type, at), update, ratio);
    static_cast<R*>(job.updates)[at] = update;
    static_cast<R*>(job.ratios)[at] = ratio;
    if (const int bin = bin_of(update); bin < kBins) count(bin);
    if (const int bin = bin_of(ratio); bin < kBins) count(kBins + bin);
    if (moments.gradient == nullptr) continue;
    static_cast<R*>(job.directions)[at] =
        agreement(element_of<R>(moments.gradient, moments.gradient_type, at), exp_avg);
  }
}

// Runs a whole DeriveJob on one thread of the host.
inline void derive_all(const DeriveJob& job) {
  const auto count = [&](int bin) { ++job.histograms[bin]; };
  if (job.moments.type == DType::fp64) {
    derive_elements(job, job.moments.terms<double>(), 0, 1, count);
  } else {
    derive_elements(job, job.moments.terms<float>(), 0, 1, count);
  }
}

}  // namespace brigade
