#include "transport/hierarchical/cells.h"

#include <algorithm>
#include <cstring>

namespace brigade::hierarchical {
namespace {

class ArrayCells final : public Cells {
 public:
  ArrayCells(const Arrays& arrays, const Topology& topology)
      : arrays_(arrays),
        rank_(topology.neighbours()[topology.place]),
        ranks_(topology.ranks),
        // Ranks that are each alone on a host send their values as they are, which may be narrower.
        between_hosts_(topology.all_alone() ? arrays.kernel.whole : arrays.kernel.between_hosts) {
    const std::size_t bytes = arrays.kernel.element_bytes;
    const std::size_t partial = topology.all_alone() ? bytes : arrays.kernel.partial_bytes;
    shape = {arrays.pattern, arrays.count, arrays.root, bytes, partial, bytes, partial != bytes};
    input_owner = result_owner = arrays.owner;
  }

  const std::byte* read(Cell cell, std::byte* /*scratch*/) override {
    const void* row = arrays_.inputs[shape.pattern == Pattern::reduce_scatter ? cell.row : 0];
    return static_cast<const std::byte*>(row) + cell.slice.begin * shape.input_bytes;
  }

  void combine_ranks(Inputs inputs, void* partials, std::size_t count) override {
    arrays_.kernel.within_host(inputs, {&partials, 1}, count, 1);
  }

  void combine_hosts(Inputs partials, void* results, std::size_t count) override {
    between_hosts_(partials, {&results, 1}, count, ranks_);
  }

  std::byte* destination(Cell cell) override {
    if (shape.pattern == Pattern::reduce_scatter && cell.row != rank_) return nullptr;
    if (shape.pattern == Pattern::broadcast && shape.root == rank_) return nullptr;
    void* row = arrays_.outputs[shape.pattern == Pattern::all_gather ? cell.row : 0];
    return static_cast<std::byte*>(row) + cell.slice.begin * shape.result_bytes;
  }

  void write(Cell cell, const std::byte* results) override {
    std::byte* output = destination(cell);
    if (output == nullptr || output == results) return;
    std::memmove(output, results, cell.slice.size() * shape.result_bytes);
  }

 private:
  const Arrays& arrays_;
  const int rank_;
  const int ranks_;
  const ReduceKernel::Loop between_hosts_;
};

class GradientCells final : public Cells {
 public:
  GradientCells(const Reduction& job, const Topology& topology)
      : job_(job), codec_(*job.codec), topology_(topology) {
    shape = {.pattern = Pattern::allreduce,
             .count = (job.count() + block_ - 1) / block_,
             .input_bytes = block_ * width_,
             .partial_bytes = codec_.partial_bytes(job, topology),
             .result_bytes = codec_.block_bytes()};
    shape.converts = !codec_.leaves_alone(job.type) || shape.partial_bytes != width_;
    result_owner = job.memory->block();
    for (Statistics* table : {job.local.table.get(), job.reduced.table.get()}) {
      if (table != nullptr) std::fill_n(table, job.spans.size(), Statistics{});
    }
  }

  // A cell within one gradient is not copied. Absent gradients and padding count as zeros.
  const std::byte* read(Cell cell, std::byte* scratch) override {
    const Slice values = values_of(cell);
    const std::byte* inputs = scratch;
    std::size_t filled = 0;
    job_.for_each_span(values, [&](std::size_t index, std::size_t at, std::size_t count) {
      const Span& span = job_.spans[index];
      const cpu::Probe local = probe(job_.local, index);
      const std::size_t offset = at - values.begin;
      std::byte* copy = scratch + offset * width_;
      std::memset(scratch + filled * width_, 0, (offset - filled) * width_);
      filled = offset + count;
      if (span.source == nullptr) {
        return cpu::measure(std::memset(copy, 0, count * width_), job_.type, count, local);
      }
      const auto* source =
          static_cast<const std::byte*>(span.source) + (job_.begin() + at - span.offset) * width_;
      if (count == values.size()) return cpu::measure(inputs = source, job_.type, count, local);
      cpu::pack({source, job_.type, copy, job_.type, count, 1, local});
    });
    std::memset(scratch + filled * width_, 0, (values.size() - filled) * width_);
    return inputs;
  }

  void combine_ranks(Inputs inputs, void* partials, std::size_t count) override {
    codec_.encode(job_, topology_, inputs, partials, count * block_);
  }

  void combine_hosts(Inputs partials, void* results, std::size_t count) override {
    codec_.combine(job_, topology_, partials, results, count * block_);
  }

  std::byte* destination(Cell cell) override {
    return codec_.leaves_alone(job_.type) ? slot_at(cell.slice.begin) : nullptr;
  }

  void write(Cell cell, const std::byte* results) override {
    const Slice values = values_of(cell);
    job_.for_each_span(values, [&](std::size_t index, std::size_t at, std::size_t count) {
      codec_.decode(job_, results, at - values.begin, count, slot_at(at),
                    probe(job_.reduced, index));
    });
  }

 private:
  static cpu::Probe probe(const Readings& readings, std::size_t span) {
    return {readings.table ? readings.table.get() + span : nullptr, readings.eps};
  }
  Slice values_of(Cell cell) const { return {cell.slice.begin * block_, cell.slice.end * block_}; }
  std::byte* slot_at(std::size_t at) const {
    return job_.memory->block().get() + (job_.begin() + at) * width_;
  }

  const Reduction& job_;
  const Codec& codec_;
  const Topology& topology_;
  const std::size_t block_ = codec_.block_values();
  const std::size_t width_ = size_of(job_.type);
};

}  // namespace

std::unique_ptr<Cells> cells_of(const Payload& payload, const Topology& topology) {
  if (const auto* arrays = std::get_if<Arrays>(&payload)) {
    return std::make_unique<ArrayCells>(*arrays, topology);
  }
  return std::make_unique<GradientCells>(std::get<Reduction>(payload), topology);
}

}  // namespace brigade::hierarchical
