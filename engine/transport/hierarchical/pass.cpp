#include "transport/hierarchical/pass.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "kernels/cpu/kernels.h"
#include "transport/shm/collectives.h"
#include "transport/shm/transport.h"
#include "transport/slicing.h"

namespace brigade::hierarchical {
namespace {

// How many chunks a stage that waits for the network runs behind the one before it.
constexpr std::size_t lag = 2;
constexpr std::size_t ring = 2 * lag + 1;

// The type of a host's sum on the network. Gradients that are 16-bit themselves are rounded only
// once, at the end, unless the user has asked for the cheaper sum.
DType partial_type(const Reduction& job) {
  const bool exact = job.wire == job.type && job.accumulate != Accumulate::native;
  return exact && size_of(job.type) == 2 ? DType::fp32 : job.wire;
}

// output = (inputs[0] x weights[0] + inputs[1] x weights[1] + ...) / divisor, rounded once.
// Without weights, each is 1.
void add(std::span<const void* const> inputs, std::span<const double> weights, DType input_type,
         void* output, DType output_type, std::size_t count, double divisor) {
  if (input_type == output_type && weights.empty()) {
    return cpu::sum({inputs, {&output, 1}, input_type, input_type, count, divisor});
  }
  constexpr std::size_t most = 2048;
  const DType wide = input_type == DType::fp64 ? DType::fp64 : DType::fp32;
  alignas(64) std::array<std::byte, most * sizeof(double)> total;
  alignas(64) std::array<std::byte, most * sizeof(double)> term;
  const std::array<const void*, 2> both{total.data(), term.data()};
  void* const sum = total.data();
  for (std::size_t done = 0; done < count; done += most) {
    const std::size_t size = std::min(most, count - done);
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      cpu::pack({static_cast<const std::byte*>(inputs[i]) + done * size_of(input_type), input_type,
                 i == 0 ? sum : term.data(), wide, size, weights.empty() ? 1 : 1 / weights[i]});
      if (i > 0) cpu::sum({both, {&sum, 1}, wide, wide, size});
    }
    cpu::pack({sum, wide, static_cast<std::byte*>(output) + done * size_of(output_type),
               output_type, size, divisor});
  }
}

class Pass {
 public:
  Pass(const Topology& topology, const Reduction& job)
      : topology_(topology),
        rail_(topology.rail),
        job_(job),
        views_(shm::views_of(*job.memory)),
        rank_(topology.host.members().rank),
        partial_(partial_type(job)),
        slicing_(job.count(), size_of(partial_), topology.rails * topology.hosts,
                 topology.block_bytes * topology.rails * topology.hosts),
        block_(slicing_.slice(0, 0).size()),
        piece_bytes_(block_ * topology.hosts * size_of(partial_)) {
    if (rail_ == nullptr) return;
    buffers_ = rail_->buffer(2 * piece_bytes_ * std::min(ring, slicing_.steps()));
    // A host's sum could overflow fp16. A power of two scales it down without rounding.
    for (int host = 0; partial_ == DType::fp16 && host < topology.hosts; ++host) {
      scales_.push_back(std::bit_ceil(static_cast<unsigned>(rail_->ranks_on(host))));
    }
  }

  void run() {
    for (Statistics* table : {job_.local.table.get(), job_.reduced.table.get()}) {
      if (table != nullptr) std::fill_n(table, job_.spans.size(), Statistics{});
    }
    if (job_.reduced.table) std::fill_n(partials(rank_), job_.spans.size(), Statistics{});

    const std::size_t steps = slicing_.steps();
    pack(0);
    for (std::size_t step = 0; step < steps + 2 * lag; ++step) {
      if (step + 1 < steps) pack(step + 1);
      if (rail_ == nullptr) continue;
      if (step < steps) scatter(step);
      if (step >= lag && step - lag < steps) gather(step - lag);
      if (step >= 2 * lag) share(step - 2 * lag);
    }
    meet()->synchronize(topology_.relayed_timeout);

    for (int rail = 0; job_.reduced.table && rail < topology_.rails; ++rail) {
      for (std::size_t index = 0; index < job_.spans.size(); ++index) {
        job_.reduced.table.get()[index].merge(partials(rail)[index]);
      }
    }
  }

 private:
  void pack(std::size_t step) {
    job_.for_each_span(
        slicing_.chunk(step), [&](std::size_t index, std::size_t at, std::size_t count) {
          const Span& span = job_.spans[index];
          std::byte* slot = slot_at(rank_, at);
          const void* source = span.source == nullptr
                                   ? std::memset(slot, 0, count * size_of(job_.type))
                                   : static_cast<const std::byte*>(span.source) +
                                         (job_.begin() + at - span.offset) * size_of(job_.type);
          Statistics* figures = job_.local.table ? job_.local.table.get() + index : nullptr;
          if (source == slot && figures == nullptr) return;
          cpu::pack({source, job_.type, slot, job_.type, count, 1, {figures, job_.local.eps}});
        });
    packed_.push_back(meet());
  }

  // The padding between slots is zero on every rank, so it is summed along with the rest.
  void scatter(std::size_t step) {
    packed_[step]->synchronize(topology_.relayed_timeout);
    const Slice piece = piece_of(step);
    if (piece.size() == 0) return;
    inputs_.clear();
    for (int rank = 0; rank < std::ssize(views_); ++rank) {
      inputs_.push_back(slot_at(rank, piece.begin));
    }
    add(inputs_, {}, job_.type, outgoing(step), partial_, piece.size(),
        scales_.empty() ? 1 : scales_[rail_->host()]);
    const std::size_t filled = piece.size() * size_of(partial_);
    std::memset(outgoing(step) + filled, 0, piece_bytes_ - filled);
    requests_[step % ring] =
        rail_->network().all_to_all(outgoing(step), incoming(step), block_ * size_of(partial_));
  }

  void gather(std::size_t step) {
    if (piece_of(step).size() == 0) return;
    rail_->finish(*requests_[step % ring]);
    inputs_.clear();
    for (int host = 0; host < topology_.hosts; ++host) {
      inputs_.push_back(incoming(step) + host * block_ * size_of(partial_));
    }
    const std::size_t bytes = block_ * size_of(job_.wire);
    add(inputs_, scales_, partial_, outgoing(step) + rail_->host() * bytes, job_.wire, block_,
        job_.divisor);
    requests_[step % ring] = rail_->network().all_gather(outgoing(step), bytes);
  }

  void share(std::size_t step) {
    const Slice piece = piece_of(step);
    if (piece.size() == 0) return;
    rail_->finish(*requests_[step % ring]);
    job_.for_each_span(piece, [&](std::size_t index, std::size_t at, std::size_t count) {
      Statistics* figures = job_.reduced.table ? partials(rank_) + index : nullptr;
      cpu::pack({.source = outgoing(step) + (at - piece.begin) * size_of(job_.wire),
                 .source_type = job_.wire,
                 .destination = slot_at(rank_, at),
                 .destination_type = job_.type,
                 .count = count,
                 .after = {figures, job_.reduced.eps}});
    });
    for (int rank = 0; rank < std::ssize(views_); ++rank) {
      if (rank == rank_) continue;
      std::memcpy(slot_at(rank, piece.begin), slot_at(rank_, piece.begin),
                  piece.size() * size_of(job_.type));
    }
  }

  std::shared_ptr<shm::Task> meet() {
    auto meeting = shm::barrier(header_);
    topology_.host.submit(meeting, shm::Driver::caller);
    return meeting;
  }

  Slice piece_of(std::size_t step) const {
    return {slicing_.slice(step, rank_ * topology_.hosts).begin,
            slicing_.slice(step, (rank_ + 1) * topology_.hosts - 1).end};
  }
  std::byte* slot_at(int rank, std::size_t at) const {
    return views_[rank].data + (job_.begin() + at) * size_of(job_.type);
  }
  Statistics* partials(int rank) const { return views_[rank].partials + job_.first_slot; }
  std::byte* outgoing(std::size_t step) const { return buffers_ + step % ring * 2 * piece_bytes_; }
  std::byte* incoming(std::size_t step) const { return outgoing(step) + piece_bytes_; }

  const Topology& topology_;
  Rail* rail_;
  const Reduction& job_;
  Header header_ = job_.header();
  std::span<const shm::BucketView> views_;
  int rank_;  // within the host, which is also the number of its rail
  DType partial_;
  Slicing slicing_;
  std::size_t block_;  // in elements
  std::size_t piece_bytes_;
  std::byte* buffers_ = nullptr;
  std::vector<double> scales_;  // what each host divides its sum by; empty if none does
  std::vector<const void*> inputs_;
  std::vector<std::shared_ptr<shm::Task>> packed_;
  std::array<std::unique_ptr<Request>, ring> requests_;
};

}  // namespace

void reduce(const Topology& topology, const Reduction& job) { Pass(topology, job).run(); }

}  // namespace brigade::hierarchical
