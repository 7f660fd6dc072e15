// The CUDA kernels against float64: their threads' code in loops on the simulation, or on a real
// GPU.
#include "kernels/cuda/work.h"
#include "support/rig.h"

namespace brigade::test {
namespace {

using oracle::kTypes;

constexpr double eps = 0.01;

void on_one_gpu(const std::function<void(Rank&)>& body) { run_everywhere(1, body); }

void expect_statistics(Rank& rank, const Readings& readings, const std::vector<Values>& tensors) {
  for (std::size_t t = 0; t < tensors.size(); ++t) {
    rank.check([t, found = readings.table.get()[t], values = tensors[t]] {
      INFO("tensor " << t);
      oracle::require_statistics(found, values, eps);
    });
  }
}

// Packs the tensors, of which every fifth is absent, and takes the mean of the buffer back to their
// type. Sources and slots are aligned, or lie at whatever element comes next.
void check_casts(Rank& rank, std::vector<Values> tensors, DType type, DType wire, double divisor,
                 bool aligned) {
  Device& device = *rank.device;
  Values sources;
  std::vector<Span> spans;
  for (std::size_t t = 0; t < tensors.size(); ++t) {
    sources.resize(aligned ? (sources.size() + 71) / 64 * 64 : sources.size() + 1, 9);
    spans.push_back({nullptr, sources.size(), tensors[t].size()});
    sources.insert(sources.end(), tensors[t].begin(), tensors[t].end());
  }
  const std::size_t count = sources.size() + 3;
  const auto source = device.allocate(sources.size() * size_of(type));
  const auto buffer = device.allocate((count + 1) * size_of(wire));
  const auto result = device.allocate(count * size_of(type));
  rank.write(source.get(), sources, type);
  rank.write(buffer.get(), Values(count + 1, 7), wire);
  rank.write(result.get(), Values(count, 5), type);

  Values packed(count);
  packed.push_back(7);
  Values finished(count, 5);
  std::vector<Values> means;
  for (std::size_t t = 0; t < tensors.size(); ++t) {
    if (t % 5 == 4) tensors[t].assign(tensors[t].size(), 0);
    if (t % 5 != 4) spans[t].source = source.get() + spans[t].offset * size_of(type);
    const Values sent = oracle::mean({tensors[t]}, type, wire, divisor);
    means.push_back(oracle::mean({sent}, wire, type, divisor));
    std::ranges::copy(sent, packed.data() + spans[t].offset);
    std::ranges::copy(means.back(), finished.data() + spans[t].offset);
  }

  for (const bool measured : {false, true}) {
    const Readings before{measured ? device.allocate_statistics(spans.size()) : nullptr, eps};
    const Readings after{measured ? device.allocate_statistics(spans.size()) : nullptr, eps};
    device.pack(rank.stream(), {spans, type, buffer.get(), wire, count, divisor, before});
    device.mean(rank.stream(), {spans, buffer.get(), wire, result.get(), type, divisor, after});
    rank.expect(rank.read(buffer.get(), count + 1, wire), packed);
    rank.expect(rank.read(result.get(), count, type), finished);
    if (!measured) continue;
    expect_statistics(rank, before, tensors);
    expect_statistics(rank, after, means);
  }
}

TEST_CASE("pack and mean cast between all types, at any length and alignment", "[kernels]") {
  const DType type = GENERATE(from_range(std::begin(kTypes), std::end(kTypes)));
  const DType wire = GENERATE(from_range(std::begin(kTypes), std::end(kTypes)));
  const bool aligned = GENERATE(true, false);
  CAPTURE(name_of(type), name_of(wire), aligned);
  const std::size_t tile = cuda::kTileBytes / size_of(type);
  std::vector<Values> tensors;
  for (const std::size_t count : {0UL, 1UL, tile + 9, 7UL, 301UL, 0UL, tile - 1, 64UL, 0UL}) {
    tensors.push_back(oracle::sample(type, count, count, count != 7));
  }
  on_one_gpu([&](Rank& rank) { check_casts(rank, tensors, type, wire, aligned ? 3 : 4, aligned); });
}

TEST_CASE("a bucket may hold more tensors than one launch takes", "[kernels]") {
  const unsigned size = GENERATE(as<unsigned>{}, cuda::kFewSegments, cuda::kManySegments + 2);
  std::vector<Values> tensors(size);
  for (unsigned t = 0; t < size; ++t) tensors[t] = oracle::sample(DType::fp32, t % 4, t);
  on_one_gpu([&](Rank& rank) { check_casts(rank, tensors, DType::fp32, DType::fp32, 1, false); });
}

TEST_CASE("a GPU's statistics match float64 where fp32 squares overflow or underflow",
          "[kernels]") {
  std::vector<Values> tensors;
  for (const int exponent : {-140, -80, -62, -52, 0, 60, 64, 120}) {
    for (double& x : tensors.emplace_back(oracle::sample(DType::fp32, 200, 1))) {
      x = oracle::round_to(DType::fp32, std::ldexp(x, exponent));
    }
  }
  on_one_gpu([&](Rank& rank) { check_casts(rank, tensors, DType::fp32, DType::fp32, 1, true); });
}

TEST_CASE("past the limit on blocks, each takes several tiles", "[kernels]") {
  on_one_gpu([](Rank& rank) {
    constexpr std::size_t count = std::size_t{cuda::kMostTiles} * cuda::kTileBytes / 8 + 4099;
    const auto data = rank.device->allocate(count * 8);
    const std::size_t places[] = {0, 2047, 2048, 4096, count / 2, count - 1};
    for (const auto at : places) rank.write(data.get() + at * 8, {6}, DType::fp64);
    const Readings readings{rank.device->allocate_statistics(1), eps};
    rank.device->mean(
        rank.stream(),
        {{{nullptr, 0, count}}, data.get(), DType::fp64, data.get(), DType::fp64, 2, readings});
    for (const auto at : places) rank.expect(rank.read(data.get() + at * 8, 1, DType::fp64), {3});
    const Statistics found = *readings.table;
    rank.expect(found.count == count && found.zeros == count - 6 && found.sum == 18,
                "every element counted once");
  });
}

TEST_CASE("a GPU's sum adds in order and rounds once", "[kernels]") {
  const DType type = GENERATE(from_range(std::begin(kTypes), std::end(kTypes)));
  const std::size_t stride = GENERATE(2112, 2113);
  const int terms = GENERATE(1, 3);
  CAPTURE(name_of(type), stride, terms);
  on_one_gpu([&](Rank& rank) {
    constexpr std::size_t count = 2101;
    const auto memory = rank.device->allocate(terms * stride * size_of(type));
    SumJob job{{}, memory.get(), type, count, 1.0 * terms};
    std::vector<Values> parts;
    for (int term = terms; term-- > 0;) {  // from high addresses to low ones
      std::byte* input = memory.get() + term * stride * size_of(type);
      rank.write(input, parts.emplace_back(oracle::sample(type, count, term, true)), type);
      job.inputs.push_back(input);
    }
    rank.device->sum(rank.stream(), job);
    Values expected = oracle::mean(parts, type, type, terms);
    expected.resize(stride);
    rank.expect(rank.read(memory.get(), stride, type), expected);
  });
}

}  // namespace
}  // namespace brigade::test
