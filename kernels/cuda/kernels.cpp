// Cuts jobs into launches, and launches into blocks.
#include "kernels/cuda/kernels.h"

#include <algorithm>

#include "kernels/cuda/launch.h"
#include "kernels/cuda/threads.h"

namespace brigade::cuda {
namespace {

std::uint64_t divide_up(std::uint64_t a, std::uint64_t b) { return (a + b - 1) / b; }

template <unsigned kCapacity>
cudaError_t cast_some(cudaStream_t stream, const CastJob& job, std::size_t first, unsigned size) {
  Cast<kCapacity> work{};
  static_cast<CastOptions&>(work) = {
      .source_type = job.source_type,
      .destination = job.destination,
      .destination_type = job.destination_type,
      .divisor = Divisor<float>(job.divisor),
      .wide_divisor = Divisor<double>(job.divisor),
      .zero_gaps = job.zero_until != 0,
      .measure = job.measure,
      .zero_bound = zero_bound<float>(job.eps),
      .wide_zero_bound = job.eps,
      .eps_factor = job.eps_factor,
      .partials = job.partials,
      .results = job.measure == Measure::nothing ? nullptr : job.results + first};
  work.size = size;
  std::ranges::copy(job.segments.subspan(first, size), work.segments);
  const std::size_t next = first + size;
  work.segments[size].offset =
      next < job.segments.size() ? job.segments[next].offset : job.zero_until;

  std::uint64_t elements = 1;
  for (unsigned index = 0; index < size; ++index) elements += extent(work, index);
  const std::uint64_t tile = kTileBytes / size_of(job.source_type);
  work.block_elements = tile * divide_up(elements, tile * kMostTiles);
  for (unsigned index = 0; index < size; ++index) {
    work.first_block[index + 1] =
        work.first_block[index] + divide_up(extent(work, index), work.block_elements);
  }
  return launch(stream, work);
}

// Moves leading items into `work`, for as long as they `belong` with the first. Returns their
// blocks.
template <class Item, class Belong>
unsigned fill(Batch<Item>& work, std::span<const Item>& items, const Belong& belong) {
  for (work.size = 0; work.size < std::min<std::size_t>(items.size(), work.kCapacity) &&
                      belong(items.front(), items[work.size]);
       ++work.size) {
    work.items[work.size] = items[work.size];
    work.first_block[work.size + 1] =
        work.first_block[work.size] + divide_up(items[work.size].count, work.block_elements);
  }
  items = items.subspan(work.size);
  return work.first_block[work.size];
}

}  // namespace

cudaError_t cast(cudaStream_t stream, const CastJob& job) {
  for (std::size_t first = 0; first < job.segments.size(); first += kManySegments) {
    const unsigned size = std::min<std::size_t>(job.segments.size() - first, kManySegments);
    const cudaError_t status = size <= kFewSegments
                                   ? cast_some<kFewSegments>(stream, job, first, size)
                                   : cast_some<kManySegments>(stream, job, first, size);
    if (status != cudaSuccess) return status;
  }
  return cudaSuccess;
}

cudaError_t sum(cudaStream_t stream, std::span<const void* const> inputs, void* output, DType type,
                std::uint64_t count, double divisor) {
  const auto step = [&](std::size_t to) {
    return reinterpret_cast<std::intptr_t>(inputs[to]) -
           reinterpret_cast<std::intptr_t>(inputs[to - 1]);
  };
  for (std::size_t input = 2; input < inputs.size(); ++input) {
    if (step(input) != step(1)) return cudaErrorInvalidValue;
  }
  const Sum work{.inputs = inputs[0],
                 .stride = inputs.size() > 1 ? step(1) : 0,
                 .terms = static_cast<std::uint32_t>(inputs.size()),
                 .output = output,
                 .type = type,
                 .count = count,
                 .divisor = Divisor<float>(divisor),
                 .wide_divisor = Divisor<double>(divisor)};
  const auto blocks = divide_up(count * size_of(type), std::uint64_t{kThreads} * kVectorBytes);
  return launch(stream, work, std::min<std::uint64_t>(blocks, kMostTiles));
}

cudaError_t derive(cudaStream_t stream, const DeriveJob& job) {
  const auto blocks = divide_up(job.moments.count, std::uint64_t{kThreads} * kLoads);
  return launch(stream, job, std::min<std::uint64_t>(blocks, kMostTiles));
}

cudaError_t update(cudaStream_t stream, std::span<const Update> jobs, BlockFigures* figures,
                   double eps) {
  Updates work{};
  work.block_elements = figures != nullptr ? kResultElements : kTileBytes / sizeof(float);
  work.figures = figures;
  work.zero_bound = zero_bound<float>(eps);
  work.wide_zero_bound = eps;
  while (!jobs.empty()) {
    const unsigned blocks = fill(work, jobs, [](const Update& a, const Update& b) {
      return (a.type == DType::fp64) == (b.type == DType::fp64);
    });
    if (const cudaError_t status = launch(stream, work); status != cudaSuccess) return status;
    if (figures != nullptr) work.figures += blocks;
  }
  return cudaSuccess;
}

cudaError_t checksums(cudaStream_t stream, std::span<const Sample> samples, std::uint64_t* sums) {
  Checksums work{};
  work.block_elements = kResultElements;
  work.sums = sums;
  while (!samples.empty()) {
    const unsigned blocks = fill(work, samples, [](const Sample&, const Sample&) { return true; });
    if (const cudaError_t status = launch(stream, work); status != cudaSuccess) return status;
    work.sums += blocks;
  }
  return cudaSuccess;
}

}  // namespace brigade::cuda
