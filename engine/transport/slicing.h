#pragma once

#include <algorithm>
#include <cstddef>

#include "transport/transport.h"

namespace brigade {

struct Slice {
  std::size_t begin = 0;
  std::size_t end = 0;

  std::size_t size() const { return end - begin; }
};

// Calls visit(index, begin, count) for each part of a span that lies in `slice`. The slice counts
// from the reduction's start, and `begin` from the bucket's.
template <class Visit>
void for_each_span(const Reduction& job, Slice slice, const Visit& visit) {
  const std::size_t low = job.begin() + slice.begin;
  const std::size_t high = job.begin() + slice.end;
  auto span = std::partition_point(job.spans.begin(), job.spans.end(),
                                   [&](const Span& one) { return one.offset + one.count <= low; });
  for (; span != job.spans.end() && span->offset < high; ++span) {
    const std::size_t begin = std::max(low, span->offset);
    const std::size_t end = std::min(high, span->offset + span->count);
    if (begin < end) visit(static_cast<std::size_t>(span - job.spans.begin()), begin, end - begin);
  }
}

// Cuts `count` elements into steps of about `chunk_bytes`, and each step into one slice for each
// rank. Slices are whole cache lines, so that no two ranks write to one line.
class Slicing {
 public:
  Slicing(std::size_t count, std::size_t element_bytes, int ranks, std::size_t chunk_bytes)
      : count_(count), ranks_(static_cast<std::size_t>(ranks)) {
    const std::size_t line = std::max<std::size_t>(64 / element_bytes, 1);
    const std::size_t most = std::max<std::size_t>(chunk_bytes / element_bytes / ranks_ / line, 1);
    const std::size_t lines = std::max<std::size_t>(ceil_div(count, line * ranks_), 1);
    steps_ = ceil_div(lines, most);
    slice_ = ceil_div(lines, steps_) * line;
  }

  std::size_t steps() const { return steps_; }
  // Empty past the end.
  Slice slice(std::size_t step, int rank) const {
    const std::size_t begin = (step * ranks_ + static_cast<std::size_t>(rank)) * slice_;
    return {std::min(begin, count_), std::min(begin + slice_, count_)};
  }
  Slice chunk(std::size_t step) const { return {slice(step, 0).begin, slice(step + 1, 0).begin}; }

 private:
  static std::size_t ceil_div(std::size_t a, std::size_t b) { return (a + b - 1) / b; }

  std::size_t count_;
  std::size_t ranks_;
  std::size_t steps_;
  std::size_t slice_;
};

}  // namespace brigade
