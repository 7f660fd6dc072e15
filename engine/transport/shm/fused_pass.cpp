#include "transport/shm/fused_pass.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "kernels/cpu/kernels.h"
#include "transport/slicing.h"

namespace brigade::shm {
namespace {

// Part of a span: the elements that one kernel call handles.
struct Piece {
  std::size_t span = 0;
  std::size_t begin = 0;  // within the bucket
  std::size_t count = 0;
  std::size_t number = 0;  // pieces later in the bucket have larger ones
};

// Each piece has figures of its own, which are merged in the bucket's order at the end. So they do
// not depend on which thread took which step, or when.
struct Figures {
  std::size_t span = 0;
  Statistics local;
  Statistics reduced;
};

class FusedPass final : public Task {
 public:
  FusedPass(const Header& header, Slicing slicing, Reduction reduction,
            std::span<const BucketView> views)
      : Task(header, slicing.steps(), Kind::parallel),
        slicing_(slicing),
        job_(std::move(reduction)),
        width_(size_of(job_.type)),
        views_(views),
        figures_(job_.local.table || job_.reduced.table ? runs * steps() + job_.spans.size() : 0) {}

 private:
  // A chunk has three runs: the slices before this rank's, its own, and those after it. Runs are
  // numbered through the bucket.
  static constexpr std::size_t runs = 3;

  void publish(std::size_t step) override {
    const Slice chunk = slicing_.chunk(step);
    const Slice own = slicing_.slice(step, rank());
    const auto pack = [&](const Piece& piece) {
      const void* source = source_of(piece);
      std::byte* slot = slot_of(rank(), piece);
      if (source == slot && !job_.local.table) return;
      cpu::pack({.source = source,
                 .source_type = job_.type,
                 .destination = slot,
                 .destination_type = job_.type,
                 .count = piece.count,
                 .before = probe(job_.local, &Figures::local, piece)});
    };
    for_each_piece({chunk.begin, own.begin}, runs * step, pack);
    for_each_piece({own.end, chunk.end}, runs * step + 2, pack);
  }

  void combine(std::size_t step) override {
    std::vector<const void*> inputs(views_.size());
    std::vector<void*> outputs(views_.size());
    for_each_piece(slicing_.slice(step, rank()), runs * step + 1, [&](const Piece& piece) {
      for (int peer = 0; peer < ranks(); ++peer)
        inputs[peer] = outputs[peer] = slot_of(peer, piece);
      inputs[rank()] = source_of(piece);
      cpu::sum({.inputs = inputs,
                .outputs = outputs,
                .type = job_.type,
                .wire = wire_type_,
                .count = piece.count,
                .divisor = static_cast<double>(job_.divisor),
                .own = static_cast<std::size_t>(rank()),
                .local = probe(job_.local, &Figures::local, piece),
                .reduced = probe(job_.reduced, &Figures::reduced, piece),
                .streaming = job_.is_worth_streaming(piece.count)});
    });
  }

  // Every peer has published this task, so none is still reading this bucket's last partials.
  void conclude() override {
    if (job_.local.table) merge(&Figures::local, job_.local.table.get());
    if (job_.reduced.table) merge(&Figures::reduced, views_[rank()].partials + job_.first_slot);
  }

  void collect(std::size_t step) override {
    if (step + 1 < steps() || !job_.reduced.table) return;
    for (std::size_t span = 0; span < job_.spans.size(); ++span) {
      Statistics total;
      for (const BucketView& view : views_) total.merge(view.partials[job_.first_slot + span]);
      job_.reduced.table.get()[span] = total;
    }
  }

  // Each piece needs an entry of its own in `figures_`. From one piece of the bucket to the next,
  // its run, its span or both get larger, and neither gets smaller. So their sum serves as a
  // number.
  template <class Visit>
  void for_each_piece(Slice slice, std::size_t run, const Visit& visit) const {
    job_.for_each_span(slice, [&](std::size_t index, std::size_t begin, std::size_t count) {
      visit(Piece{index, job_.begin() + begin, count, run + index});
    });
  }

  std::byte* slot_of(int rank, const Piece& piece) const {
    return views_[rank].data + piece.begin * width_;
  }

  // An absent gradient becomes zeros in its slot.
  const void* source_of(const Piece& piece) const {
    const Span& span = job_.spans[piece.span];
    if (span.source == nullptr) return std::memset(slot_of(rank(), piece), 0, piece.count * width_);
    return static_cast<const std::byte*>(span.source) + (piece.begin - span.offset) * width_;
  }

  cpu::Probe probe(const Readings& readings, Statistics Figures::*kind, const Piece& piece) {
    if (!readings.table) return {};
    figures_[piece.number].span = piece.span;
    return {&(figures_[piece.number].*kind), readings.eps};
  }

  void merge(Statistics Figures::*kind, Statistics* table) const {
    std::fill_n(table, job_.spans.size(), Statistics{});
    for (const Figures& figures : figures_) table[figures.span].merge(figures.*kind);
  }

  Slicing slicing_;
  Reduction job_;
  std::size_t width_;
  const DType wire_type_ = job_.codec->number_type().value_or(job_.type);
  std::span<const BucketView> views_;
  std::vector<Figures> figures_;
};

}  // namespace

std::shared_ptr<Task> fused_pass(const Pipeline& pipeline, const Header& header,
                                 Reduction reduction, std::span<const BucketView> views) {
  const Slicing slicing(reduction.count(), size_of(reduction.type), pipeline.members().size(),
                        pipeline.stage_bytes());
  return std::make_shared<FusedPass>(header, slicing, std::move(reduction), views);
}

}  // namespace brigade::shm
