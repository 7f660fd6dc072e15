// The order in which neighbours update their slices and hand each other the results.
//
// One optimizer step is cut into several exchanges, which steps() counts. In each, every rank
// updates some pieces of its slices, and writes their directions or new weights to its stage, a
// buffer that its peers read. Each rank works out the same schedule by itself.
#pragma once

#include <span>
#include <vector>

#include "optimizer/tensor.h"

namespace brigade::optimizer {

// One tensor's work in a step, or a piece of that.
struct Job {
  const Tensor* tensor = nullptr;
  Update update{};
  MomentStatistics* figures = nullptr;  // null: none are taken
  std::size_t offset = 0;               // of a piece, in the stage

  // The update of some elements in the slice of `rank`, with the state's arrays.
  Update part(int rank, Slice slice) const;
};

class Schedule {
 public:
  // A stage holds `stage_bytes`. It is cut into windows of `window_bytes`, and no piece lies in
  // two. The jobs are those of whole tensors, and must outlive this.
  Schedule(std::span<const Job> jobs, int ranks, std::size_t stage_bytes, std::size_t window_bytes);

  std::size_t steps() const { return bytes_.size(); }
  // How much of its stage the fullest rank uses.
  std::size_t bytes(std::size_t step) const { return bytes_[step]; }

  // A rank's pieces, each with a copy to `stage`, unless that is null.
  std::vector<Job> send(int rank, std::size_t step, std::byte* stage) const;
  // Appends the work that brings a peer's pieces from its stage into this rank's weights.
  void receive(int peer, std::size_t step, std::byte* stage, std::vector<Job>& jobs) const;

 private:
  struct Piece {
    std::size_t step;
    const Job* job;
    Slice slice;         // of the tensor
    std::size_t offset;  // in the stage
  };
  std::span<const Piece> pieces(int rank, std::size_t step) const;

  std::vector<std::vector<Piece>> pieces_;  // by rank, and then in order
  std::vector<std::size_t> bytes_;
};

}  // namespace brigade::optimizer
