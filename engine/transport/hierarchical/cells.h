// A payload as the pass between hosts sees it (pass.h): cells to read and write, and their
// arithmetic.
//
// The data is rows of `count` elements: one row, or in a reduce-scatter and an all-gather one for
// each rank. A rank's **inputs** are combined within its host into **partials**, and the hosts'
// partials into **results**. Each of the three may have a type of its own.
//
// An element of a bucket is one block of its codec. (In schedule.h, a block is one message.)
//
// Only the thread that runs the collective calls it, and no call throws.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "transport/payload.h"

namespace brigade::hierarchical {

// The same on all ranks.
struct Shape {
  Pattern pattern{};
  std::size_t count = 0;
  int root = 0;  // of a broadcast
  // Of an element.
  std::size_t input_bytes = 1;
  std::size_t partial_bytes = 1;
  std::size_t result_bytes = 1;
  // False if a rank that is alone on its host can send its inputs as that host's partials.
  bool converts = false;

  bool reduces() const {
    return pattern == Pattern::allreduce || pattern == Pattern::reduce_scatter;
  }
  bool has_row_for_each_rank() const {
    return pattern == Pattern::reduce_scatter || pattern == Pattern::all_gather;
  }
};

// A part of one row.
struct Cell {
  int row = 0;
  Slice slice;
};

class Cells {
 public:
  using Inputs = std::span<const void* const>;

  virtual ~Cells() = default;

  // This rank's inputs: where they lie, or else in `scratch`. No cell is asked for twice.
  virtual const std::byte* read(Cell cell, std::byte* scratch) = 0;
  // The inputs are in the order of the ranks, or of the hosts. The output may be one of the inputs,
  // if it has their type.
  virtual void combine_ranks(Inputs inputs, void* partials, std::size_t count) = 0;
  virtual void combine_hosts(Inputs partials, void* results, std::size_t count) = 0;
  // Where the results may be put directly, or null.
  virtual std::byte* destination(Cell cell) = 0;
  // Takes the results, which may be in their place already. The cells come in the same order on
  // every rank.
  virtual void write(Cell cell, const std::byte* results) = 0;

  Shape shape;
  // Whoever holds one of these keeps that memory valid. A network that cannot cancel a message is
  // given no memory that has no owner.
  std::shared_ptr<const void> input_owner;
  std::shared_ptr<const void> result_owner;
};

// The payload and the topology must outlive the result.
std::unique_ptr<Cells> cells_of(const Payload& payload, const Topology& topology);

}  // namespace brigade::hierarchical
