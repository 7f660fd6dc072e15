// The codecs that cast each value to a number type.
#include "transport/codec.h"

#include <algorithm>
#include <array>
#include <bit>

#include "transport/payload.h"

namespace brigade {
namespace {

void add(Codec::Inputs inputs, DType input_type, void* output, DType output_type, std::size_t count,
         double divisor) {
  cpu::sum({.inputs = inputs,
            .outputs = {&output, 1},
            .type = input_type,
            .wire = input_type,
            .count = count,
            .divisor = divisor,
            .output_type = output_type});
}

// A sum of so many values could overflow fp16. A power of two scales them down without rounding.
double headroom(DType type, std::size_t terms) {
  return type == DType::fp16 ? static_cast<double>(std::bit_ceil(terms)) : 1;
}

class Cast final : public Codec {
 public:
  explicit Cast(DType wire) : wire_type_(wire) {}

  const char* name() const override { return name_of(wire_type_); }
  std::size_t block_bytes() const override { return size_of(wire_type_); }
  std::optional<DType> number_type() const override { return wire_type_; }

  std::size_t partial_bytes(const Reduction& job, const Topology& topology) const override {
    return size_of(partial_type(job, topology));
  }

  void encode(const Reduction& job, const Topology& topology, Inputs gradients, void* partials,
              std::size_t count) const override {
    const DType partial = partial_type(job, topology);
    add(gradients, job.type, partials, partial, count, headroom(partial, gradients.size()));
  }

  void combine(const Reduction& job, const Topology& topology, Inputs partials, void* results,
               std::size_t count) const override {
    const DType partial = partial_type(job, topology);
    if (partial != DType::fp16 || topology.all_alone()) {
      return add(partials, partial, results, wire_type_, count, job.divisor);
    }
    // Each host's sum is scaled up again in fp32, in runs that stay in the cache.
    constexpr std::size_t most = 2048;
    alignas(64) std::array<float, most> total;
    alignas(64) std::array<float, most> term;
    const std::array<const void*, 2> both{total.data(), term.data()};
    for (std::size_t done = 0; done < count; done += most) {
      const std::size_t size = std::min(most, count - done);
      for (std::size_t host = 0; host < partials.size(); ++host) {
        cpu::pack({static_cast<const Half*>(partials[host]) + done, partial,
                   (host == 0 ? total : term).data(), DType::fp32, size,
                   1 / headroom(partial, topology.hosts[host].size())});
        if (host > 0) add(both, DType::fp32, total.data(), DType::fp32, size, 1);
      }
      cpu::pack({total.data(), DType::fp32, static_cast<Half*>(results) + done, wire_type_, size,
                 static_cast<double>(job.divisor)});
    }
  }

  void decode(const Reduction& job, const std::byte* results, std::size_t first, std::size_t count,
              void* slot, cpu::Probe probe) const override {
    const void* source = results + first * size_of(wire_type_);
    if (source == slot) return cpu::measure(slot, job.type, count, probe);
    cpu::sum({.inputs = {&source, 1},
              .outputs = {&slot, 1},
              .type = wire_type_,
              .wire = wire_type_,
              .count = count,
              .reduced = probe,
              .streaming = job.is_worth_streaming(count),
              .output_type = job.type});
  }

  void encode(const Reduction& job, Device& gpu, Stream stream, void* buffer) const override {
    const double divisor = is_summed_by_wire(job) ? headroom(wire_type_, job.divisor) : 1;
    gpu.pack(stream, {job.spans, job.type, buffer, wire_type_, job.count(), divisor, job.local});
  }

  void combine(const Reduction& job, Device& gpu, Stream stream, Inputs partials, void* results,
               std::size_t count) const override {
    gpu.sum(stream,
            {{partials.begin(), partials.end()}, results, wire_type_, count, 1.0 * job.divisor});
  }

  void decode(const Reduction& job, Device& gpu, Stream stream, const void* buffer,
              void* slots) const override {
    const double divisor =
        is_summed_by_wire(job) ? job.divisor / headroom(wire_type_, job.divisor) : 1;
    if (divisor == 1 && buffer == slots && !job.reduced.table) return;
    gpu.mean(stream, {job.spans, buffer, wire_type_, slots, job.type, divisor, job.reduced});
  }

 private:
  // Gradients that are 16-bit themselves are rounded only once, at the end, unless the user has
  // asked for the cheaper sum. So the sum of a host's ranks travels in fp32.
  DType partial_type(const Reduction& job, const Topology& topology) const {
    const bool exact = wire_type_ == job.type && job.accumulate != Accumulate::native;
    return exact && size_of(wire_type_) == 2 && !topology.all_alone() ? DType::fp32 : wire_type_;
  }

  const DType wire_type_;
};

}  // namespace

// They are never destroyed, since a reducer may outlive static objects.
const Codec& Codec::of(DType type) {
  static const auto& casts =
      *new std::array{Cast(DType::fp32), Cast(DType::fp64), Cast(DType::fp16), Cast(DType::bf16)};
  return *std::ranges::find(casts, type, &Cast::number_type);
}

// The wire would add 16-bit numbers in 16 bits.
bool Codec::is_summed_by_wire(const Reduction& job) const {
  return number_type() && (job.accumulate != Accumulate::fp32 || block_bytes() > 2);
}

}  // namespace brigade
