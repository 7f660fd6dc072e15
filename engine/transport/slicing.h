// Who owns which slice. A large allreduce is a reduce-scatter and then an all-gather: the owner
// of a slice combines all ranks' values for it, and hands the result to the others.
//
// The elements go in steps. A step's elements are a chunk, which is cut into equal slices, one for
// each rank in order. Slices are whole lines, such as those of a cache, so the last chunk may reach
// past the end. That excess is padding.
//
//   | step 0: rank 0 | rank 1 | rank 2 | step 1: rank 0 | rank 1 | rank 2 : padding |
#pragma once

#include <algorithm>
#include <cstddef>

namespace brigade {

// In elements.
struct Slice {
  std::size_t begin = 0;
  std::size_t end = 0;

  std::size_t size() const { return end - begin; }
};

class Slicing {
 public:
  // The fewest equal chunks of at most `chunk_bytes`, or of one line for each rank if that is more.
  Slicing(std::size_t count, std::size_t element_bytes, int ranks, std::size_t chunk_bytes,
          std::size_t line_bytes = 64)
      : count_(count), ranks_(static_cast<std::size_t>(ranks)) {
    const std::size_t line = std::max<std::size_t>(line_bytes / element_bytes, 1);
    const std::size_t most = std::max<std::size_t>(chunk_bytes / element_bytes / ranks_ / line, 1);
    const std::size_t lines = std::max<std::size_t>(ceil_div(count, line * ranks_), 1);
    steps_ = ceil_div(lines, most);
    width_ = ceil_div(lines, steps_) * line;
  }

  std::size_t steps() const { return steps_; }
  // Of every slice, padding included.
  std::size_t width() const { return width_; }
  std::size_t start(std::size_t step, int rank) const { return (step * ranks_ + rank) * width_; }

  // These two leave the padding out, so they are empty past the end.
  Slice slice(std::size_t step, int rank) const {
    return {std::min(start(step, rank), count_), std::min(start(step, rank + 1), count_)};
  }
  Slice chunk(std::size_t step) const { return {slice(step, 0).begin, slice(step + 1, 0).begin}; }

 private:
  static std::size_t ceil_div(std::size_t a, std::size_t b) { return (a + b - 1) / b; }

  std::size_t count_;
  std::size_t ranks_;
  std::size_t steps_;
  std::size_t width_;
};

}  // namespace brigade
