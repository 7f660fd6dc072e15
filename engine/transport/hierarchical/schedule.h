// Who sends what to whom, in one collective between hosts. Plain values and pure functions.
//
// The first rank of every host forms a **rail**, the second ranks another, and so on up to the size
// of the smallest host. The data goes in **steps**. Each rail takes an equal share of a step, and
// cuts that into **blocks**, each of which is one message:
//
//   pattern          its blocks                       host g sends host h      and then
//   allreduce        one, if the data is small        the block
//                    or else one for each host        block h                  h relays its result
//   broadcast        the same                         the same, if g has the root
//   reduce-scatter   the rows of each host's ranks    block h
//   all-gather       the same                         block g
//
// A **trip** is the time that a message takes between hosts. Relaying is a second one. A large
// allreduce has each of H hosts send and receive 2 (H - 1) / H times its bytes, however
// many ranks it has.
#pragma once

#include <optional>
#include <vector>

#include "transport/hierarchical/cells.h"

namespace brigade::hierarchical {

// In bytes.
struct Limits {
  std::size_t message = 0;
  std::size_t step = 0;
  std::size_t notice = 0;  // the most that can go with a notice (rail.h)
  std::size_t trip = 0;    // as many as are worth sending to save a trip
};

class Schedule {
 public:
  Schedule(const Shape& shape, const Topology& topology, const Limits& limits);

  std::size_t steps() const { return slicing_.steps(); }
  int blocks() const { return blocks_; }
  // Whether each host has only its own block's results after the first trip, and sends those on.
  bool relays() const { return relays_; }
  // Whether the first trip's messages are so small that they go with the notices.
  bool is_small() const { return small_; }

  // The block that one host sends another on the first trip. A host "sends" itself the one that it
  // has results of afterwards.
  std::optional<int> sent(int from, int to) const;
  // Whether a host gets a relayed block. The root's has it already.
  bool needs_relay(int host) const { return relays_ && host != root_host_; }

  // A block is cells of equal size, in a row. Both may be empty.
  int cells(int block) const;
  Cell cell(std::size_t step, int rail, int block, int index) const;
  std::size_t count(std::size_t step, int rail, int block) const {
    return cells(block) * cell(step, rail, block, 0).slice.size();
  }

  // In elements: a block's room, where it starts in a rail's share, and the room of that.
  std::size_t room(int block) const { return cells(block) * slicing_.width(); }
  std::size_t offset(int block) const { return offsets_[block]; }
  std::size_t share() const { return offsets_.back(); }

 private:
  const Shape& shape_;
  const Topology& topology_;
  int root_host_ = -1;
  bool relays_;
  int blocks_;
  Slicing slicing_;
  std::vector<std::size_t> offsets_{0};
  bool small_;
};

}  // namespace brigade::hierarchical
