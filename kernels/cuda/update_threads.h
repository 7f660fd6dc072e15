// What each thread of the optimizer's kernels does. Like threads.h, it compiles for the host too.
#pragma once

#include "kernels/cuda/threads.h"

namespace brigade::cuda {

// A block's part of a Batch.
template <class Item>
struct Assignment {
  const Item& item;
  std::uint64_t begin;
  std::uint64_t end;
};

template <class Item>
BRIGADE_HOST_DEVICE Assignment<Item> assignment_of(const Batch<Item>& work, unsigned block) {
  const unsigned index = segment_of(work.first_block, work.size, block);
  const std::uint64_t begin = (block - work.first_block[index]) * work.block_elements;
  return {work.items[index], begin, lesser(begin + work.block_elements, work.items[index].count)};
}

BRIGADE_HOST_DEVICE std::uint64_t checksum_thread(const Checksums& work, unsigned block,
                                                  unsigned thread) {
  const auto mine = assignment_of(work, block);
  return checksum(mine.item, mine.begin + thread, mine.end, kThreads);
}

template <class T, class R, unsigned kWidth>
BRIGADE_HOST_DEVICE void load_widened(Vector<R, kWidth>& values, const void* array,
                                      std::uint64_t at) {
  const auto stored = load<Vector<T, kWidth>>(static_cast<const T*>(array) + at);
  BRIGADE_UNROLL
  for (unsigned i = 0; i < kWidth; ++i) values.lanes[i] = widen(stored.lanes[i]);
}

// Zeros if there is no array.
template <class R, unsigned kWidth>
BRIGADE_HOST_DEVICE Vector<R, kWidth> load_as(const void* array, DType type, std::uint64_t at) {
  Vector<R, kWidth> values{};
  if (array == nullptr) return values;
  if (std::is_same_v<R, double> || type == DType::fp32) {
    load_widened<R>(values, array, at);
  } else if (type == DType::bf16) {
    load_widened<BFloat>(values, array, at);
  } else {
    load_widened<Half>(values, array, at);
  }
  return values;
}

template <class T, class R, unsigned kWidth>
BRIGADE_HOST_DEVICE void store_narrowed(const Vector<R, kWidth>& values, void* array,
                                        std::uint64_t at) {
  Vector<T, kWidth> stored;
  BRIGADE_UNROLL
  for (unsigned i = 0; i < kWidth; ++i) stored.lanes[i] = narrow<T>(values.lanes[i]);
  store(static_cast<T*>(array) + at, stored);
}

template <class R, unsigned kWidth>
BRIGADE_HOST_DEVICE void store_as(const Vector<R, kWidth>& values, void* array, DType type,
                                  std::uint64_t at) {
  if (array == nullptr) return;
  if (std::is_same_v<R, double> || type == DType::fp32) {
    store_narrowed<R>(values, array, at);
  } else if (type == DType::bf16) {
    store_narrowed<BFloat>(values, array, at);
  } else {
    store_narrowed<Half>(values, array, at);
  }
}

// One thread's share of a block of Updates. If it measures, it calls `count` with indices into
// BlockFigures::bins.
template <class R, bool kMeasured, class Count>
class UpdateThread {
 public:
  BRIGADE_HOST_DEVICE UpdateThread(const Updates& work, unsigned block, unsigned thread,
                                   Count count)
      : mine_(assignment_of(work, block)),
        terms_(mine_.item.terms.template as<R>()),
        zero_bound_(std::is_same_v<R, double> ? R(work.wide_zero_bound) : work.zero_bound),
        thread_(thread),
        count_(count) {
    BRIGADE_UNROLL
    for (auto& tally : tallies) tally = Tally<R>::empty();
  }

  // Whole vectors if every array is aligned, and one element at a time otherwise.
  BRIGADE_HOST_DEVICE void run() {
    const Update& job = mine_.item;
    const bool vectors = aligned(job.weights) && aligned(job.gradient) && aligned(job.first) &&
                         aligned(job.second) && aligned(job.largest) && aligned(job.master) &&
                         aligned(job.copy);
    const std::uint64_t whole = vectors ? mine_.end - mine_.end % kFullWidth<R> : mine_.begin;
    sweep<kFullWidth<R>>(mine_.begin, whole);
    sweep<1>(whole, mine_.end);
  }

  Tally<R> tallies[BlockFigures::kKinds];

 private:
  template <unsigned kWidth>
  BRIGADE_HOST_DEVICE void sweep(std::uint64_t begin, std::uint64_t end) {
    const Update& job = mine_.item;
    for (auto at = begin + std::uint64_t{thread_} * kWidth; at < end;
         at += std::uint64_t{kThreads} * kWidth) {
      const auto weights = load_as<R, kWidth>(job.weights, job.type, at);
      if (job.formula != Formula::none) {
        update(weights, at);
      } else {
        store_as(weights, job.copy, job.type, at);
      }
    }
  }

  template <unsigned kWidth>
  BRIGADE_HOST_DEVICE void update(Vector<R, kWidth> weights, std::uint64_t at) {
    Vector<R, kWidth> copied;
    const Update& job = mine_.item;
    const auto gradient = load_as<R, kWidth>(job.gradient, job.gradient_type, at);
    const auto master = load_as<R, kWidth>(job.master, DType::fp32, at);
    auto first = load_as<R, kWidth>(job.first, job.state_type, at);
    auto second = load_as<R, kWidth>(job.second, job.state_type, at);
    auto largest = load_as<R, kWidth>(job.largest, job.state_type, at);
    BRIGADE_UNROLL
    for (unsigned i = 0; i < kWidth; ++i) {
      Element<R> x{weights.lanes[i], gradient.lanes[i], first.lanes[i],
                   second.lanes[i],  largest.lanes[i],  master.lanes[i]};
      const R direction = apply(job, terms_, x);
      copied.lanes[i] = job.copies_direction ? direction : x.weight;
      weights.lanes[i] = x.weight;
      first.lanes[i] = rounded_to(job.state_type, x.first);
      second.lanes[i] = rounded_to(job.state_type, x.second);
      largest.lanes[i] = x.largest;
    }
    store_as(copied, job.copy, job.type, at);
    store_as(weights, job.weights, job.type, at);
    store_as(weights, job.master, DType::fp32, at);
    store_as(first, job.first, job.state_type, at);
    store_as(second, job.second, job.state_type, at);
    store_as(largest, job.largest, job.state_type, at);
    if (kMeasured && job.formula == Formula::adam) measure(first, second, gradient);
  }

  template <unsigned kWidth>
  BRIGADE_HOST_DEVICE void measure(const Vector<R, kWidth>& first, const Vector<R, kWidth>& second,
                                   const Vector<R, kWidth>& gradient) {
    Vector<R, kWidth> updates;
    Vector<R, kWidth> ratios;
    Vector<R, kWidth> directions;
    BRIGADE_UNROLL
    for (unsigned i = 0; i < kWidth; ++i) {
      terms_.adam.derive(first.lanes[i], second.lanes[i], updates.lanes[i], ratios.lanes[i]);
      directions.lanes[i] = agreement(gradient.lanes[i], first.lanes[i]);
      if (const int bin = bin_of(updates.lanes[i]); bin < kBins) count_(bin);
      if (const int bin = bin_of(ratios.lanes[i]); bin < kBins) count_(kBins + bin);
    }
    tallies[0].add(first, zero_bound_);
    tallies[1].add(second, zero_bound_);
    tallies[2].add(updates, zero_bound_);
    tallies[3].add(ratios, zero_bound_);
    tallies[4].add(directions, zero_bound_);
  }

  const Assignment<Update> mine_;
  const UpdateTerms<R> terms_;
  const R zero_bound_;
  const unsigned thread_;
  const Count count_;
};

}  // namespace brigade::cuda
