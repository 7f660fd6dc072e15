// The order in which neighbours update their slices and hand each other the new weights.
//
// It goes in steps. In each, every rank updates some pieces of its slices and writes the new
// weights to its stage too, a buffer that its peers read. Each rank works out the same schedule by
// itself.
#pragma once

#include <span>
#include <vector>

#include "optimizer/tensor.h"

namespace brigade::optimizer {

// One tensor's work in a step.
struct Job {
  const Tensor* tensor = nullptr;
  Update update{};                      // of this rank's slice
  MomentStatistics* figures = nullptr;  // null: none are taken
};

class Schedule {
 public:
  // A stage holds `stage_bytes`, and a piece `piece_bytes` at most. The jobs must outlive this.
  Schedule(std::span<const Job> jobs, int ranks, std::size_t stage_bytes, std::size_t piece_bytes);

  std::size_t steps() const { return bytes_.size(); }
  // How much of its stage the fullest rank uses.
  std::size_t bytes(std::size_t step) const { return bytes_[step]; }

  // This rank's pieces, each with a copy to `stage`, unless that is null.
  std::vector<Job> send(int rank, std::size_t step, std::byte* stage) const;
  // Appends the copies from a peer's stage to this rank's weights.
  void receive(int peer, std::size_t step, std::byte* stage, std::vector<Job>& copies) const;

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
