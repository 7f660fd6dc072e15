#include "transport/hierarchical/gradients.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "kernels/cpu/kernels.h"

namespace brigade::hierarchical {
namespace {

// Gradients that are 16-bit themselves are rounded only once, at the end, unless the user has asked
// for the cheaper sum. So a sum of several ranks' travels in fp32.
DType partial_type(const Reduction& job, const Topology& topology) {
  const bool exact = job.wire == job.type && job.accumulate != Accumulate::native;
  return exact && size_of(job.type) == 2 && !topology.all_alone() ? DType::fp32 : job.wire;
}

cpu::Probe probe(const Readings& readings, std::size_t span) {
  return {readings.table ? readings.table.get() + span : nullptr, readings.eps};
}

void add(Payload::Inputs inputs, DType input_type, void* output, DType output_type,
         std::size_t count, double divisor) {
  cpu::sum({.inputs = inputs,
            .outputs = {&output, 1},
            .type = input_type,
            .wire = input_type,
            .count = count,
            .divisor = divisor,
            .output_type = output_type});
}

}  // namespace

Gradients::Gradients(const Reduction& job, const Topology& topology)
    : job_(job), host_(topology.host), partial_(partial_type(job, topology)) {
  shape = {.pattern = Pattern::allreduce,
           .count = job.count(),
           .input_bytes = size_of(job.type),
           .partial_bytes = size_of(partial_),
           .result_bytes = size_of(job.wire),
           .converts = partial_ != job.type};
  result_owner = job.memory->block();
  for (Statistics* table : {job.local.table.get(), job.reduced.table.get()}) {
    if (table != nullptr) std::fill_n(table, job.spans.size(), Statistics{});
  }
  // A host's sum could overflow fp16. A power of two scales it down without rounding.
  if (partial_ != DType::fp16 || topology.all_alone()) return;
  for (const auto& ranks : topology.hosts) {
    scales_.push_back(static_cast<double>(std::bit_ceil(ranks.size())));
  }
}

// A cell within one gradient is not copied. Absent gradients and padding count as zeros.
const std::byte* Gradients::read(Cell cell, std::byte* scratch) {
  const std::size_t width = size_of(job_.type);
  const std::byte* inputs = scratch;
  std::size_t filled = 0;
  job_.for_each_span(cell.slice, [&](std::size_t index, std::size_t at, std::size_t count) {
    const Span& span = job_.spans[index];
    const std::size_t offset = at - cell.slice.begin;
    std::byte* copy = scratch + offset * width;
    std::memset(scratch + filled * width, 0, (offset - filled) * width);
    filled = offset + count;
    if (span.source == nullptr) {
      return cpu::measure(std::memset(copy, 0, count * width), job_.type, count,
                          probe(job_.local, index));
    }
    const auto* source =
        static_cast<const std::byte*>(span.source) + (job_.begin() + at - span.offset) * width;
    if (count < cell.slice.size()) {
      return cpu::pack({source, job_.type, copy, job_.type, count, 1, probe(job_.local, index)});
    }
    cpu::measure(inputs = source, job_.type, count, probe(job_.local, index));
  });
  std::memset(scratch + filled * width, 0, (cell.slice.size() - filled) * width);
  return inputs;
}

void Gradients::combine_ranks(Inputs inputs, void* partials, std::size_t count) {
  add(inputs, job_.type, partials, partial_, count, scales_.empty() ? 1 : scales_[host_]);
}

void Gradients::combine_hosts(Inputs partials, void* results, std::size_t count) {
  if (!scales_.empty()) return combine_scaled(partials, results, count);
  add(partials, partial_, results, job_.wire, count, job_.divisor);
}

// Each host's sum is scaled up again in fp32, in blocks that stay in the cache.
void Gradients::combine_scaled(Inputs partials, void* results, std::size_t count) const {
  constexpr std::size_t most = 2048;
  alignas(64) std::array<float, most> total;
  alignas(64) std::array<float, most> term;
  const std::array<const void*, 2> both{total.data(), term.data()};
  for (std::size_t done = 0; done < count; done += most) {
    const std::size_t size = std::min(most, count - done);
    for (std::size_t host = 0; host < partials.size(); ++host) {
      cpu::pack({static_cast<const std::byte*>(partials[host]) + done * size_of(partial_), partial_,
                 (host == 0 ? total : term).data(), DType::fp32, size, 1 / scales_[host]});
      if (host > 0) add(both, DType::fp32, total.data(), DType::fp32, size, 1);
    }
    cpu::pack({total.data(), DType::fp32,
               static_cast<std::byte*>(results) + done * size_of(job_.wire), job_.wire, size,
               static_cast<double>(job_.divisor)});
  }
}

std::byte* Gradients::place(Cell cell) {
  return job_.wire == job_.type ? slot_at(cell.slice.begin) : nullptr;
}

void Gradients::write(Cell cell, const std::byte* results) {
  job_.for_each_span(cell.slice, [&](std::size_t index, std::size_t at, std::size_t count) {
    const void* source = results + (at - cell.slice.begin) * size_of(job_.wire);
    void* slot = slot_at(at);
    if (source == slot) return cpu::measure(slot, job_.type, count, probe(job_.reduced, index));
    cpu::sum({.inputs = {&source, 1},
              .outputs = {&slot, 1},
              .type = job_.wire,
              .wire = job_.wire,
              .count = count,
              .reduced = probe(job_.reduced, index),
              .streaming = job_.is_worth_streaming(count),
              .output_type = job_.type});
  });
}

std::byte* Gradients::slot_at(std::size_t at) const {
  return job_.memory->block().get() + (job_.begin() + at) * size_of(job_.type);
}

}  // namespace brigade::hierarchical
