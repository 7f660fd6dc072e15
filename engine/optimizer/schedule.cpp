#include "optimizer/schedule.h"

#include <algorithm>

namespace brigade::optimizer {

Update Job::part(int rank, Slice slice) const {
  Update part = update.part(slice.begin, slice.size());
  const std::array arrays{&part.first, &part.second, &part.largest, &part.master};
  const auto used = tensor->form().has;  // the state may hold more, from other hyperparameters
  for (const Array array : all_arrays) {
    if (used[array]) *arrays[array] = tensor->share().address(rank, array, slice.begin);
  }
  return part;
}

// A piece starts on a cache line of the stage, and is whole lines unless it ends its slice.
Schedule::Schedule(std::span<const Job> jobs, int ranks, std::size_t stage_bytes,
                   std::size_t window_bytes)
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
        const std::size_t room =
            std::min(stage_bytes - used, window_bytes - used % window_bytes) / line * line;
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
    Update update = piece.job->part(rank, piece.slice);
    if (stage != nullptr) update.copy = stage + piece.offset;
    jobs.push_back({piece.job->tensor, update, piece.job->figures, piece.offset});
  }
  return jobs;
}

void Schedule::receive(int peer, std::size_t step, std::byte* stage, std::vector<Job>& jobs) const {
  for (const Piece& piece : pieces(peer, step)) {
    const Update& whole = piece.job->update;
    const DType type = whole.type;
    void* weights = static_cast<std::byte*>(whole.weights) + piece.slice.begin * size_of(type);
    Update update{Formula::none, type, type, type, piece.slice.size()};
    if (whole.copies_direction) {
      update.formula = Formula::sgd;
      update.weights = weights;
      update.gradient = stage + piece.offset;
      update.terms = {.decay = whole.terms.decay, .rate = whole.terms.rate};
    } else {
      update.weights = stage + piece.offset;
      update.copy = weights;
    }
    jobs.push_back({piece.job->tensor, update, nullptr, piece.offset});
  }
}

}  // namespace brigade::optimizer
