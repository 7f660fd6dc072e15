#include "transport/shm/short_pass.h"

#include <cstring>
#include <utility>

#include "device/host.h"
#include "kernels/cpu/kernels.h"

namespace brigade::shm {
namespace {

class ShortPass final : public Task {
 public:
  ShortPass(Reduction reduction, std::byte* bucket)
      : Task(reduction.header(), 1, Kind::one_way),
        job_(std::move(reduction)),
        width_(size_of(job_.type)),
        bucket_(bucket) {}

 private:
  void publish(std::size_t /*step*/) override {
    for (const Span& span : job_.spans) {
      if (span.source == nullptr) {
        std::memset(staged(rank(), span), 0, span.count * width_);
      } else {
        std::memcpy(staged(rank(), span), span.source, span.count * width_);
      }
    }
  }

  void combine(std::size_t /*step*/) override {
    std::vector<const void*> inputs(ranks());
    for (std::size_t index = 0; index < job_.spans.size(); ++index) {
      const Span& span = job_.spans[index];
      for (int peer = 0; peer < ranks(); ++peer) inputs[peer] = staged(peer, span);
      void* const slot = bucket_ + span.offset * width_;
      cpu::sum({.inputs = inputs,
                .outputs = {&slot, 1},
                .type = job_.type,
                .wire = job_.wire,
                .count = span.count,
                .divisor = static_cast<double>(job_.divisor),
                .own = static_cast<std::size_t>(rank()),
                .local = fresh_probe(job_.local, index),
                .reduced = fresh_probe(job_.reduced, index)});
    }
  }

  std::byte* staged(int rank, const Span& span) const {
    return stage(rank, 0) + (span.offset - job_.begin()) * width_;
  }

  Reduction job_;
  std::size_t width_;
  std::byte* bucket_;
};

}  // namespace

// Each rank reads all of every other's stage.
bool suits_short_pass(const Pipeline& pipeline, const Reduction& reduction) {
  const auto ranks = static_cast<std::size_t>(pipeline.members().size());
  return reduction.count() * size_of(reduction.type) * ranks <= pipeline.stage_bytes();
}

std::shared_ptr<Task> short_pass(Reduction reduction, std::byte* bucket) {
  return std::make_shared<ShortPass>(std::move(reduction), bucket);
}

}  // namespace brigade::shm
