#include "transport/shm/fused_pass.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "kernels/cpu/kernels.h"
#include "transport/shm/slicing.h"

namespace brigade::shm {
namespace {

// A smaller bucket may well be in the cache when the optimizer comes to read it.
constexpr std::size_t least_streamed_bytes = 512 << 10;

cpu::Probe probe(const Readings& readings, Statistics* table, std::size_t index) {
  return {readings.table ? table + index : nullptr, readings.eps};
}

class FusedPass final : public Task {
 public:
  FusedPass(Slicing slicing, Reduction reduction, std::span<const BucketView> views)
      : Task(reduction.header(), slicing.steps(), false),
        slicing_(slicing),
        job_(std::move(reduction)),
        width_(size_of(job_.type)),
        views_(views),
        inputs_(views.size()),
        outputs_(views.size()) {}

 private:
  void publish(std::size_t step) override {
    if (step == 0) {
      for (const Readings* readings : {&job_.local, &job_.reduced}) {
        if (readings->table) std::fill_n(readings->table.get(), job_.spans.size(), Statistics{});
      }
    }
    const Slice chunk = slicing_.chunk(step);
    const Slice own = slicing_.slice(step, rank());
    const auto pack = [&](std::size_t index, std::size_t begin, std::size_t count) {
      const void* source = source_at(index, begin, count);
      std::byte* slot = slot_at(rank(), begin);
      if (source == slot && !job_.local.table) return;
      cpu::pack({.source = source,
                 .source_type = job_.type,
                 .destination = slot,
                 .destination_type = job_.type,
                 .count = count,
                 .before = probe(job_.local, job_.local.table.get(), index)});
    };
    for_each_span({chunk.begin, own.begin}, published_span_, pack);
    for_each_span({own.end, chunk.end}, published_span_, pack);
  }

  void combine(std::size_t step) override {
    // Every peer has published this task, so none is still reading the previous one's partials.
    Statistics* partials = views_[rank()].partials + job_.first_slot;
    if (step == 0 && job_.reduced.table) std::fill_n(partials, job_.spans.size(), Statistics{});

    const auto sum = [&](std::size_t index, std::size_t begin, std::size_t count) {
      for (int peer = 0; peer < ranks(); ++peer) {
        inputs_[peer] = outputs_[peer] = slot_at(peer, begin);
      }
      inputs_[rank()] = source_at(index, begin, count);
      cpu::sum({.inputs = inputs_,
                .outputs = outputs_,
                .type = job_.type,
                .wire = job_.wire,
                .count = count,
                .divisor = static_cast<double>(job_.divisor),
                .own = static_cast<std::size_t>(rank()),
                .local = probe(job_.local, job_.local.table.get(), index),
                .reduced = probe(job_.reduced, partials, index),
                .streaming = job_.count() * width_ >= least_streamed_bytes &&
                             count * width_ >= least_streamed_run});
    };
    for_each_span(slicing_.slice(step, rank()), combined_span_, sum);
  }

  void collect(std::size_t step) override {
    if (step + 1 < steps() || !job_.reduced.table) return;
    for (const BucketView& view : views_) {
      for (std::size_t index = 0; index < job_.spans.size(); ++index) {
        job_.reduced.table.get()[index].merge(view.partials[job_.first_slot + index]);
      }
    }
  }

  // Visits the parts of the spans that lie in `slice`. Slices come in order, so `cursor` remembers
  // where to go on.
  template <class Visit>
  void for_each_span(Slice slice, std::size_t& cursor, const Visit& visit) const {
    const std::size_t low = job_.begin() + slice.begin;
    const std::size_t high = job_.begin() + slice.end;
    for (; cursor < job_.spans.size() && job_.spans[cursor].offset < high; ++cursor) {
      const Span& span = job_.spans[cursor];
      const std::size_t begin = std::max(low, span.offset);
      const std::size_t end = std::min(high, span.offset + span.count);
      if (begin < end) visit(cursor, begin, end - begin);
      if (span.offset + span.count > high) break;
    }
  }

  std::byte* slot_at(int rank, std::size_t element) const {
    return views_[rank].data + element * width_;
  }

  // An absent gradient becomes zeros in its slot.
  const void* source_at(std::size_t index, std::size_t begin, std::size_t count) const {
    const Span& span = job_.spans[index];
    if (span.source == nullptr) return std::memset(slot_at(rank(), begin), 0, count * width_);
    return static_cast<const std::byte*>(span.source) + (begin - span.offset) * width_;
  }

  // Each streamed call ends in a fence, which a short one does not repay.
  static constexpr std::size_t least_streamed_run = 2048;

  Slicing slicing_;
  Reduction job_;
  std::size_t width_;
  std::span<const BucketView> views_;
  std::vector<const void*> inputs_;
  std::vector<void*> outputs_;
  std::size_t published_span_ = 0;
  std::size_t combined_span_ = 0;
};

}  // namespace

std::shared_ptr<Task> fused_pass(const Pipeline& pipeline, Reduction reduction,
                                 std::span<const BucketView> views) {
  const Slicing slicing(reduction.count(), size_of(reduction.type), pipeline.members().size(),
                        pipeline.stage_bytes());
  return std::make_shared<FusedPass>(slicing, std::move(reduction), views);
}

}  // namespace brigade::shm
