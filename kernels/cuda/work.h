// What one launch is asked to do. These are the kernels' arguments, so they are plain bytes.
#pragma once

#include <brigade/types.h>

#include <cstddef>
#include <cstdint>

#include "kernels/checksum.h"
#include "kernels/update.h"

namespace brigade::cuda {

// A thread has four 16-byte loads in flight, so a block takes 16 KiB at a time: a tile.
constexpr unsigned kThreads = 256;
constexpr unsigned kLoads = 4;
constexpr unsigned kVectorBytes = 16;
constexpr unsigned kTileBytes = kThreads * kLoads * kVectorBytes;

// Arguments are copied at every launch, so most launches use the table that fits in 4 KB. The
// larger table is near the limit of 32 KB.
constexpr unsigned kFewSegments = 128;
constexpr unsigned kManySegments = 1024;
// Past this many tiles a block takes several, which bounds the memory for partial statistics.
constexpr unsigned kMostTiles = 8192;
constexpr unsigned kMostBlocks = kMostTiles + kManySegments;

// One tensor, in elements of the destination.
struct Segment {
  const void* source;  // null stands for zeros
  std::uint64_t offset;
  std::uint64_t count;
};

enum class Measure : std::uint8_t { nothing, source, result };

struct CastOptions {
  DType source_type{};
  void* destination = nullptr;  // null: each source is cast in place
  DType destination_type{};
  Divisor<float> divisor{};
  Divisor<double> wide_divisor{};  // for fp64 sources
  bool zero_gaps = false;          // from each segment's end to the next one's offset

  Measure measure = Measure::nothing;
  float zero_bound = 0;
  double wide_zero_bound = 0;
  const float* eps_factor = nullptr;
  Statistics* partials = nullptr;  // one for each block
  Statistics* results = nullptr;   // one for each segment
};

// destination[offset + i] = source[i] / divisor, for many tensors: both the pack and the mean.
template <unsigned kCapacity>
struct Cast : CastOptions {
  std::uint32_t size = 0;
  std::uint64_t block_elements = 0;
  // Both arrays have one more entry, which says where the last segment's gap and blocks end.
  Segment segments[kCapacity + 1];
  std::uint32_t first_block[kCapacity + 1];
};
static_assert(sizeof(Cast<kFewSegments>) <= 4096 && sizeof(Cast<kManySegments>) <= 32764);

// output = (the sum of `terms` evenly spaced arrays, in their order) / divisor.
struct Sum {
  const void* inputs = nullptr;
  std::int64_t stride = 0;  // from one input to the next, in bytes
  std::uint32_t terms = 0;
  void* output = nullptr;
  DType type{};
  std::uint64_t count = 0;
  Divisor<float> divisor{};
  Divisor<double> wide_divisor{};
};

// If the host has set `*flag`, sets every bit of the data, which gives a NaN in every type.
struct Spoil {
  const std::uint32_t* flag = nullptr;
  void* data = nullptr;
  std::uint64_t bytes = 0;
};

// Runs of elements, each of which is cut into blocks.
template <class Item>
struct Batch {
  static constexpr unsigned kCapacity = 160;

  std::uint32_t size = 0;
  std::uint64_t block_elements = 0;
  Item items[kCapacity];
  std::uint32_t first_block[kCapacity + 1];  // the last entry says where the blocks end
};

// What one block has found in Adam's new moments, in the order of MomentStatistics.
struct BlockFigures {
  static constexpr unsigned kKinds = 5;

  Statistics of[kKinds];
  std::uint32_t bins[2 * kBins];  // of updates, and then of ratios
};

// Either all weights of a batch are fp64, or none is.
struct Updates : Batch<Update> {
  BlockFigures* figures = nullptr;  // one for each block; null: none are taken
  float zero_bound = 0;
  double wide_zero_bound = 0;
};
static_assert(sizeof(Updates) <= 32764);

struct Checksums : Batch<Sample> {
  std::uint64_t* sums = nullptr;  // one for each block
};

}  // namespace brigade::cuda
