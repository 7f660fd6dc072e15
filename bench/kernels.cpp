// The CPU kernels beside memcpy, on arrays that are larger than the cache, as gradients are.
#include <benchmark/benchmark.h>

#include <array>
#include <cstring>
#include <memory>
#include <random>
#include <vector>

#include "kernels/cpu/kernels.h"

namespace brigade {
namespace {

constexpr std::size_t kBytes = 128 << 20;
constexpr std::size_t kPiece = 64 << 10;  // what the shm transport hands to one call
constexpr double kEps = 1e-8;

struct alignas(4096) Array {
  std::array<std::byte, kBytes> bytes;
};

std::unique_ptr<Array> make_gradient(DType type) {
  std::minstd_rand random(1);
  std::vector<float> values(kPiece / size_of(type));
  for (float& value : values) value = std::normal_distribution<float>(0, 0.01F)(random);
  auto array = std::make_unique<Array>();
  for (std::size_t at = 0; at < kBytes; at += kPiece) {
    cpu::pack({values.data(), DType::fp32, &array->bytes[at], type, values.size()});
  }
  return array;
}

// Times `kernel(gradient, bucket, probe)` on one piece after another. Rates are of the gradient.
template <class Kernel>
void sweep(benchmark::State& state, DType type, Kernel kernel) {
  const auto gradient = make_gradient(type);
  const auto bucket = make_gradient(type);
  Statistics statistics;
  const cpu::Probe probe{state.range(0) != 0 ? &statistics : nullptr, kEps};
  std::size_t at = 0;
  while (state.KeepRunning()) {
    kernel(&gradient->bytes[at], &bucket->bytes[at], probe);
    at = (at + kPiece) % kBytes;
  }
  state.SetBytesProcessed(state.iterations() * static_cast<std::int64_t>(kPiece));
  state.SetLabel(cpu::instruction_set());
}

void plain_memcpy(benchmark::State& state) {
  sweep(state, DType::fp32,
        [](void* from, void* to, cpu::Probe) { std::memcpy(to, from, kPiece); });
}

void measure(benchmark::State& state, DType type) {
  sweep(state, type, [&](void* from, void*, cpu::Probe probe) {
    cpu::measure(from, type, kPiece / size_of(type), probe);
  });
}

void pack(benchmark::State& state, DType type, DType wire) {
  sweep(state, type, [&](void* from, void* to, cpu::Probe probe) {
    cpu::pack({from, type, to, wire, kPiece / size_of(type), 1, probe});
  });
}

// One rank's share of a two-rank allreduce: it packs a piece for its peer, and sums another. The
// piece that it packed stands in for the peer's, so that one thread is enough.
void pack_and_sum(benchmark::State& state, DType type) {
  const auto own = make_gradient(type);
  const auto result = make_gradient(type);
  const std::size_t count = kPiece / size_of(type);
  std::size_t at = 0;
  sweep(state, type, [&](void* from, void* to, cpu::Probe probe) {
    cpu::pack({from, type, to, type, count, 1, probe});
    const std::array<const void*, 2> inputs{&own->bytes[at], to};
    const std::array<void*, 2> outputs{&result->bytes[at], to};
    cpu::sum({inputs, outputs, type, type, count, 2, 0, probe, probe, true});
    at = (at + kPiece) % kBytes;
  });
  state.SetBytesProcessed(2 * state.bytes_processed());
}

void sum_of_64(benchmark::State& state) {
  std::array<float, 64> a{};
  std::array<float, 64> b{};
  const std::array<const void*, 2> inputs{a.data(), b.data()};
  const std::array<void*, 2> outputs{a.data(), b.data()};
  Statistics statistics;
  const cpu::Probe probe{state.range(0) != 0 ? &statistics : nullptr, kEps};
  while (state.KeepRunning()) {
    cpu::sum({inputs, outputs, DType::fp32, DType::fp32, a.size(), 2, 0, probe, probe});
  }
}

using enum DType;

#define WITH_AND_WITHOUT_STATISTICS ArgName("statistics")->DenseRange(0, 1)

BENCHMARK(plain_memcpy)->ArgName("statistics")->Arg(0);
BENCHMARK_CAPTURE(measure, fp32, fp32)->ArgName("statistics")->Arg(1);
BENCHMARK_CAPTURE(measure, bf16, bf16)->ArgName("statistics")->Arg(1);
BENCHMARK_CAPTURE(pack, fp32, fp32, fp32)->WITH_AND_WITHOUT_STATISTICS;
BENCHMARK_CAPTURE(pack, bf16, bf16, bf16)->WITH_AND_WITHOUT_STATISTICS;
BENCHMARK_CAPTURE(pack, fp32_to_bf16, fp32, bf16)->WITH_AND_WITHOUT_STATISTICS;
BENCHMARK_CAPTURE(pack, fp32_to_fp16, fp32, fp16)->WITH_AND_WITHOUT_STATISTICS;
BENCHMARK_CAPTURE(pack_and_sum, fp32, fp32)->WITH_AND_WITHOUT_STATISTICS;
BENCHMARK_CAPTURE(pack_and_sum, fp64, fp64)->WITH_AND_WITHOUT_STATISTICS;
BENCHMARK_CAPTURE(pack_and_sum, fp16, fp16)->WITH_AND_WITHOUT_STATISTICS;
BENCHMARK_CAPTURE(pack_and_sum, bf16, bf16)->WITH_AND_WITHOUT_STATISTICS;
BENCHMARK(sum_of_64)->WITH_AND_WITHOUT_STATISTICS;

}  // namespace
}  // namespace brigade

BENCHMARK_MAIN();
