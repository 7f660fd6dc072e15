// What each thread of each kernel does. It compiles for the host too, where tests run it in loops.
#pragma once

#include "kernels/cuda/work.h"

#ifdef __CUDA_ARCH__
#define BRIGADE_UNROLL _Pragma("unroll")
#else
#define BRIGADE_UNROLL
#endif

namespace brigade::cuda {

// Elements that move in one access. Each access needs its own size as alignment.
template <class T, unsigned kWidth>
struct alignas(kWidth * sizeof(T) < kVectorBytes ? kWidth * sizeof(T) : kVectorBytes) Vector {
  T lanes[kWidth];
};

template <class T>
constexpr unsigned kFullWidth = kVectorBytes / sizeof(T);

// A vector as whole words, which the compiler does not take apart before their load has landed.
template <class T, unsigned kWidth>
using Words =
    std::conditional_t<kWidth == 1, Vector<T, 1>, Vector<std::uint32_t, kVectorBytes / 4>>;

template <class V>
BRIGADE_HOST_DEVICE V load(const void* from) {
#ifdef __CUDA_ARCH__
  return *static_cast<const V*>(from);
#else  // a GPU would fault, and the copy keeps the host's aliasing rules
  if (reinterpret_cast<std::uintptr_t>(from) % alignof(V) != 0) __builtin_trap();
  V value;
  memcpy(&value, from, sizeof value);
  return value;
#endif
}

template <class V>
BRIGADE_HOST_DEVICE void store(void* to, const V& value) {
#ifdef __CUDA_ARCH__
  *static_cast<V*>(to) = value;
#else
  if (reinterpret_cast<std::uintptr_t>(to) % alignof(V) != 0) __builtin_trap();
  memcpy(to, &value, sizeof value);
#endif
}

BRIGADE_HOST_DEVICE bool aligned(const void* pointer) {
  return reinterpret_cast<std::uintptr_t>(pointer) % kVectorBytes == 0;
}

BRIGADE_HOST_DEVICE std::uint64_t lesser(std::uint64_t a, std::uint64_t b) { return a < b ? a : b; }

template <class R, class Work>
BRIGADE_HOST_DEVICE const Divisor<R>& divisor_of(const Work& work) {
  if constexpr (std::is_same_v<R, double>) {
    return work.wide_divisor;
  } else {
    return work.divisor;
  }
}

// The statistics of one thread or block, in as few registers as serve.
template <class R>
struct Tally {
  R min;
  R max;
  double sum;
  double squares;
  std::uint32_t count;
  std::uint32_t zeros;
  std::uint32_t nans;
  std::uint32_t infs;

  static BRIGADE_HOST_DEVICE Tally empty() { return {INFINITY, -INFINITY, 0, 0, 0, 0, 0, 0}; }

  // fp64 is slow on most cards, so a vector is summed in its own precision. Its sum of squares
  // shows whether that was sound: not after a NaN, an infinity, an overflow or an underflow.
  template <unsigned kWidth>
  BRIGADE_HOST_DEVICE void add(const Vector<R, kWidth>& values, R zero_bound) {
    R vector_sum = 0;
    R vector_squares = 0;
    R largest = 0;
    BRIGADE_UNROLL
    for (const R x : values.lanes) {
      vector_sum += x;
      vector_squares += x * x;
      largest = std::fmax(largest, std::fabs(x));
      zeros += std::fabs(x) < zero_bound ? 1 : 0;
    }
    count += kWidth;
    if (vector_squares < R{INFINITY} && (largest > R{0x1p-50} || largest == 0)) {
      sum += vector_sum;
      squares += vector_squares;
      BRIGADE_UNROLL
      for (const R x : values.lanes) stretch(x);
      return;
    }
    BRIGADE_UNROLL
    for (const R x : values.lanes) add_with_care(x);
  }

  BRIGADE_HOST_DEVICE Tally operator+(const Tally& other) const {
    return {std::fmin(min, other.min), std::fmax(max, other.max), sum + other.sum,
            squares + other.squares,   count + other.count,       zeros + other.zeros,
            nans + other.nans,         infs + other.infs};
  }

  BRIGADE_HOST_DEVICE Statistics statistics() const {
    return {min, max, sum, squares, count, zeros, nans, infs};
  }

 private:
  BRIGADE_HOST_DEVICE void stretch(R x) {
    min = std::fmin(min, x);
    max = std::fmax(max, x);
  }

  BRIGADE_HOST_DEVICE void add_with_care(R x) {
    if (std::fabs(x) < R{INFINITY}) {
      stretch(x);
      sum += x;
      squares += static_cast<double>(x) * x;
    } else if (std::fabs(x) == R{INFINITY}) {
      ++infs;
    } else {
      ++nans;
    }
  }
};

// One thread's share of a Cast. Its indices count from the block's `first` element, so 32 bits hold
// them even for a bucket of a terabyte.
template <class In, bool kMeasured>
class Caster {
 public:
  using R = Real<In>;

  BRIGADE_HOST_DEVICE Caster(const CastOptions& options, const Segment& segment,
                             std::uint64_t first, unsigned thread)
      : options_(options),
        source_(segment.source == nullptr ? nullptr
                                          : static_cast<const In*>(segment.source) + first),
        destination_(options.destination == nullptr
                         ? reinterpret_cast<char*>(const_cast<In*>(source_))
                         : static_cast<char*>(options.destination) +
                               (segment.offset + first) * size_of(options.destination_type)),
        thread_(thread),
        unchanged_(static_cast<const void*>(source_) == destination_ &&
                   divisor_of<R>(options).value == 1),
        zero_bound_(kMeasured ? zero_bound_of(options) : 0) {}

  // Whole vectors if both sides are aligned, and one element at a time otherwise.
  BRIGADE_HOST_DEVICE void cast(unsigned count) {
    if (unchanged_ && !kMeasured) return;
    const bool vectors = aligned(source_) && aligned(destination_);
    const unsigned whole = vectors ? count - count % kFullWidth<In> : 0;
    sweep<kFullWidth<In>>(0, whole);
    sweep<1>(whole, count);
  }

  BRIGADE_HOST_DEVICE void zero(unsigned begin, unsigned end) const {
    const unsigned shorts = size_of(options_.destination_type) / 2;
    for (unsigned at = begin * shorts + thread_; at < end * shorts; at += kThreads) {
      store(destination_ + std::size_t{2} * at, std::uint16_t{0});
    }
  }

  BRIGADE_HOST_DEVICE const Tally<R>& tally() const { return tally_; }

 private:
  static BRIGADE_HOST_DEVICE R zero_bound_of(const CastOptions& options) {
    if (options.eps_factor != nullptr && *options.eps_factor != 0) {
      return zero_bound<R>(options.wide_zero_bound * *options.eps_factor);
    }
    return std::is_same_v<R, double> ? static_cast<R>(options.wide_zero_bound) : options.zero_bound;
  }

  // Neighbouring threads take neighbouring vectors, and all loads are issued before any is used.
  template <unsigned kWidth>
  BRIGADE_HOST_DEVICE void sweep(unsigned begin, unsigned end) {
    constexpr unsigned kRow = kThreads * kWidth;
    for (auto first = begin + thread_ * kWidth; first < end; first += kLoads * kRow) {
      Words<In, kWidth> loaded[kLoads] = {};
      BRIGADE_UNROLL
      for (unsigned row = 0; row < kLoads; ++row) {
        const unsigned at = first + row * kRow;
        if (source_ != nullptr && at < end) loaded[row] = load<Words<In, kWidth>>(source_ + at);
      }
      BRIGADE_UNROLL
      for (unsigned row = 0; row < kLoads; ++row) {
        const unsigned at = first + row * kRow;
        if (at < end) finish(same_bits<Vector<In, kWidth>>(loaded[row]), at);
      }
    }
  }

  template <unsigned kWidth>
  BRIGADE_HOST_DEVICE void finish(const Vector<In, kWidth>& input, unsigned at) {
    Vector<R, kWidth> before;
    Vector<R, kWidth> after;
    BRIGADE_UNROLL
    for (unsigned i = 0; i < kWidth; ++i) {
      before.lanes[i] = widen(input.lanes[i]);
      after.lanes[i] = divisor_of<R>(options_).divide(before.lanes[i]);
    }
    switch (options_.destination_type) {
      case DType::fp32:
        write<float>(after, at);
        break;
      case DType::fp64:
        write<double>(after, at);
        break;
      case DType::fp16:
        write<Half>(after, at);
        break;
      case DType::bf16:
        write<BFloat>(after, at);
        break;
    }
    if constexpr (kMeasured) {
      if (options_.measure == Measure::source) after = before;
      tally_.add(after, zero_bound_);
    }
  }

  // Leaves in `values` what the destination now holds.
  template <class Out, unsigned kWidth>
  BRIGADE_HOST_DEVICE void write(Vector<R, kWidth>& values, unsigned at) const {
    Vector<Out, kWidth> output;
    BRIGADE_UNROLL
    for (unsigned i = 0; i < kWidth; ++i) {
      output.lanes[i] = narrow<Out>(values.lanes[i]);
      values.lanes[i] = static_cast<R>(widen(output.lanes[i]));
    }
    if (!unchanged_) store(destination_ + at * sizeof(Out), output);
  }

  const CastOptions& options_;
  const In* source_;
  char* destination_;
  unsigned thread_;
  bool unchanged_;
  R zero_bound_;
  Tally<R> tally_ = Tally<R>::empty();
};

// The elements that a segment's blocks cover.
template <unsigned kCapacity>
BRIGADE_HOST_DEVICE std::uint64_t extent(const Cast<kCapacity>& work, unsigned index) {
  const Segment& segment = work.segments[index];
  return work.zero_gaps ? work.segments[index + 1].offset - segment.offset : segment.count;
}

// The last of `size` segments that starts at or before this block.
BRIGADE_HOST_DEVICE unsigned segment_of(const std::uint32_t* first_block, unsigned size,
                                        unsigned block) {
  unsigned index = 0;
  for (unsigned above = size; above - index > 1;) {
    const unsigned middle = (index + above) / 2;
    if (first_block[middle] <= block) {
      index = middle;
    } else {
      above = middle;
    }
  }
  return index;
}

template <class In, bool kMeasured, unsigned kCapacity>
BRIGADE_HOST_DEVICE Tally<Real<In>> cast_thread(const Cast<kCapacity>& work, unsigned block,
                                                unsigned thread) {
  const unsigned index = segment_of(work.first_block, work.size, block);
  const Segment& segment = work.segments[index];
  const std::uint64_t first = (block - work.first_block[index]) * work.block_elements;
  const unsigned covered = lesser(work.block_elements, extent(work, index) - first);
  const unsigned held = lesser(covered, segment.count - lesser(first, segment.count));
  Caster<In, kMeasured> caster(work, segment, first, thread);
  caster.cast(held);
  caster.zero(held, covered);
  return caster.tally();
}

// One block merges the partial statistics of one segment.
template <unsigned kCapacity>
BRIGADE_HOST_DEVICE Statistics merge_thread(const Cast<kCapacity>& work, unsigned segment,
                                            unsigned thread) {
  Statistics total;
  const unsigned end = work.first_block[segment + 1];
  for (unsigned block = work.first_block[segment] + thread; block < end; block += kThreads) {
    total.merge(work.partials[block]);
  }
  return total;
}

template <class T, unsigned kWidth>
BRIGADE_HOST_DEVICE void sum_vector(const Sum& work, std::uint64_t at) {
  Real<T> total[kWidth];
  BRIGADE_UNROLL
  for (auto& lane : total) lane = -0.0F;  // x + -0 is x, for both zeros too
  for (std::uint32_t term = 0; term < work.terms; ++term) {
    const char* from = static_cast<const char*>(work.inputs) + term * work.stride + at * sizeof(T);
    const auto input = same_bits<Vector<T, kWidth>>(load<Words<T, kWidth>>(from));
    BRIGADE_UNROLL
    for (unsigned i = 0; i < kWidth; ++i) total[i] += widen(input.lanes[i]);
  }
  Vector<T, kWidth> output;
  BRIGADE_UNROLL
  for (unsigned i = 0; i < kWidth; ++i) {
    output.lanes[i] = narrow<T>(divisor_of<Real<T>>(work).divide(total[i]));
  }
  store(static_cast<T*>(work.output) + at, output);
}

// `thread` and `threads` count across the whole grid.
template <class T>
BRIGADE_HOST_DEVICE void sum_thread(const Sum& work, std::uint64_t thread, std::uint64_t threads) {
  constexpr unsigned kWidth = kFullWidth<T>;
  const bool vectors =
      aligned(work.inputs) && work.stride % kVectorBytes == 0 && aligned(work.output);
  const std::uint64_t whole = vectors ? work.count - work.count % kWidth : 0;
  for (auto at = thread * kWidth; at < whole; at += threads * kWidth)
    sum_vector<T, kWidth>(work, at);
  for (auto at = whole + thread; at < work.count; at += threads) sum_vector<T, 1>(work, at);
}

// One block is enough for what happens only after a failure.
BRIGADE_HOST_DEVICE void spoil_thread(const Spoil& work, unsigned thread) {
  if (*work.flag == 0) return;
  for (std::uint64_t at = thread; at < work.bytes; at += kThreads) {
    static_cast<unsigned char*>(work.data)[at] = 0xff;
  }
}

}  // namespace brigade::cuda
