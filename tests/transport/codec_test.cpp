// A codec that no transport knows, on every device and transport.
#include <numeric>

#include "bucket/round.h"
#include "support/rig.h"

namespace brigade::test {
namespace {

// Each block is three values, which travel negated and in fp64. So a transport that took its bytes
// for gradients, or cut a block, would give a wrong mean.
class Triples final : public Codec {
 public:
  const char* name() const override { return "triples"; }
  std::size_t block_values() const override { return 3; }
  std::size_t block_bytes() const override { return 3 * sizeof(double); }

  void encode(const Reduction& /*job*/, const Topology& /*topology*/, Inputs gradients,
              void* partials, std::size_t count) const override {
    add<float>(gradients, partials, count, -1);
  }
  void combine(const Reduction& job, const Topology& /*topology*/, Inputs partials, void* results,
               std::size_t count) const override {
    add<double>(partials, results, count, job.divisor);
  }
  void decode(const Reduction& job, const std::byte* results, std::size_t first, std::size_t count,
              void* slot, cpu::Probe probe) const override {
    cpu::pack(
        {results + first * sizeof(double), DType::fp64, slot, job.type, count, -1, {}, probe});
  }

  void encode(const Reduction& job, Device& gpu, Stream stream, void* buffer) const override {
    const std::size_t padded = bytes(job.count()) / sizeof(double);
    gpu.pack(stream, {job.spans, job.type, buffer, DType::fp64, padded, -1, job.local});
  }
  void combine(const Reduction& job, Device& gpu, Stream stream, Inputs partials, void* results,
               std::size_t count) const override {
    require_whole_blocks(count);
    gpu.sum(stream,
            {{partials.begin(), partials.end()}, results, DType::fp64, count, 1.0 * job.divisor});
  }
  void decode(const Reduction& job, Device& gpu, Stream stream, const void* buffer,
              void* slots) const override {
    gpu.mean(stream, {job.spans, buffer, DType::fp64, slots, job.type, -1, job.reduced});
  }

 private:
  static void require_whole_blocks(std::size_t count) {
    if (count % 3 != 0) throw Error("a block was cut");
  }

  template <class Input>
  static void add(Inputs inputs, void* output, std::size_t count, double divisor) {
    require_whole_blocks(count);
    for (std::size_t i = 0; i < count; ++i) {
      double total = 0;
      for (const void* input : inputs) total += static_cast<const Input*>(input)[i];
      static_cast<double*>(output)[i] = total / divisor;
    }
  }
};

TEST_CASE("a codec with blocks of its own gives the mean and its statistics on every transport") {
  const int ranks = GENERATE(2, 3, 5);
  const std::vector<std::size_t> counts{1, 700, 0, 4001, 2};
  const Triples triples;
  const auto part = [&](int rank, std::size_t t) {
    Values values = integers(counts[t], rank * 7 + t);
    for (double& value : values) value = ranks * (value + 8);  // so that each mean is whole
    return values;
  };
  run_everywhere(ranks, [&](Rank& rank) {
    std::vector<TensorEntry> entries;
    for (const TensorSpec& spec : rank.specs(counts)) entries.push_back({spec, &triples});
    BucketReducer reducer(std::make_shared<Channel>(rank.group), entries,
                          {.bucket_tensors = 3, .statistics_eps = 0});
    Round round(reducer);
    for (std::size_t t = 0; t < counts.size(); ++t) {
      round.ready(t, rank.gradient(part(rank.id(), t)));
    }
    RoundResult result = round.finish([&](DeviceId) { return rank.stream(); });
    result.statistics.wait();
    for (std::size_t t = 0; t < counts.size(); ++t) {
      const Values mean = mean_over(ranks, [&](int r) { return part(r, t); });
      rank.expect(rank.read(result.layout->slot(t).address(), counts[t]), mean);
      const Statistics& found = *result.statistics.entries[t].reduced;
      rank.expect(found.count == counts[t] && found.sum == std::reduce(mean.begin(), mean.end()),
                  cat("the statistics of t", t));
    }
  });
}

}  // namespace
}  // namespace brigade::test
