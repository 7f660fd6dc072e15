#include "optimizer/schedule.h"

#include <algorithm>

namespace brigade::optimizer {

// A piece starts on a cache line of the stage, and is whole lines unless it ends its slice.
Schedule::Schedule(std::span<const Job> jobs, int ranks, std::size_t stage_bytes,
                   std::size_t piece_bytes)
    : pieces_(ranks) {
  constexpr std::size_t line = 64;
  for (int rank = 0; rank < ranks; ++rank) {
    std::size_t step = 0;
    std::size_t used = 0;
    for (const Job& job : jobs) {
      const std::size_t size = size_of(job.update.type);
      for (Slice left = job.tensor->share().slices[rank]; left.size() > 0;) {
        if (used + line > stage_bytes) {
          ++step;
          used = 0;
        }
        const std::size_t room = std::min(stage_bytes - used, piece_bytes) / line * line;
        const Slice slice{left.begin, left.begin + std::min(left.size(), room / size)};
        pieces_[rank].push_back({step, &job, slice, used});
        left.begin = slice.end;
        used += (slice.size() * size + line - 1) / line * line;
        bytes_.resize(std::max(bytes_.size(), step + 1));
        bytes_[step] = std::max(bytes_[step], used);
      }
    }
  }
}

std::span<const Schedule::Piece> Schedule::pieces(int rank, std::size_t step) const {
  const auto& all = pieces_[rank];
  return {std::ranges::lower_bound(all, step, {}, &Piece::step),
          std::ranges::upper_bound(all, step, {}, &Piece::step)};
}

std::vector<Job> Schedule::send(int rank, std::size_t step, std::byte* stage) const {
  std::vector<Job> jobs;
  for (const Piece& piece : pieces(rank, step)) {
    Job& job = jobs.emplace_back(*piece.job);
    job.update =
        job.update.part(piece.slice.begin - job.tensor->share().own().begin, piece.slice.size());
    if (stage != nullptr) job.update.copy = stage + piece.offset;
  }
  return jobs;
}

void Schedule::receive(int peer, std::size_t step, std::byte* stage,
                       std::vector<Job>& copies) const {
  for (const Piece& piece : pieces(peer, step)) {
    const Tensor& tensor = *piece.job->tensor;
    auto* weights = static_cast<std::byte*>(tensor.weights);
    copies.push_back({&tensor,
                      {.type = tensor.type,
                       .count = piece.slice.size(),
                       .weights = stage + piece.offset,
                       .copy = weights + piece.slice.begin * size_of(tensor.type)}});
  }
}

}  // namespace brigade::optimizer
