#include "transport/hierarchical/pass.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace brigade::hierarchical {
namespace {

// How many beats a message has to arrive.
constexpr std::size_t lag = 2;

// The beat of each stage, counted from the one in which a step is staged.
constexpr std::size_t offer_beat = 1;
constexpr std::size_t release_beat = offer_beat + 1;
constexpr std::size_t combine_beat = offer_beat + lag;
constexpr std::size_t settle_beat = combine_beat + lag;
// A step is taken one beat later, at the latest, and so spans this many.
constexpr std::size_t most_beats = settle_beat + 2;

// A part of a rank's buffers, with a slot for each step that is in it at once.
struct Ring {
  Ring(std::size_t start, std::size_t bytes, std::size_t slots)
      : start(start), slot_bytes((bytes + 63) / 64 * 64), slots(slots) {}

  std::size_t at(std::size_t step) const { return start + step % slots * slot_bytes; }
  std::size_t end() const { return start + slots * slot_bytes; }

  std::size_t start;
  std::size_t slot_bytes;
  std::size_t slots;
};

struct Rings {
  Rings(const Shape& shape, const Schedule& schedule, const Topology& topology)
      : reduced(shape.reduces() ? schedule.share() : 0),
        own(shape.reduces() ? schedule.room(*schedule.sent(0, topology.host)) : 0),
        inputs(0, topology.rails * reduced * shape.input_bytes, std::min(schedule.steps(), 2UL)),
        outgoing(inputs.end(), reduced * shape.partial_bytes,
                 std::min(schedule.steps(), combine_beat)),
        incoming(outgoing.end(), topology.hosts.size() * own * shape.partial_bytes,
                 std::min(schedule.steps(), combine_beat + 1)),
        results(incoming.end(), schedule.share() * shape.result_bytes,
                std::min(schedule.steps(), most_beats)) {}

  std::size_t reduced;  // the elements of a rail's share that are combined within the host
  std::size_t own;      // and of those that this host combines between hosts
  // Each has a slot for every beat that its contents last, unless there are fewer steps.
  Ring inputs;    // every rail's share, for the host's other ranks: from stage to offer
  Ring outgoing;  // this host's partials: from offer to combine
  Ring incoming;  // the other hosts': from the beat of stage to combine
  Ring results;   // for the host's other ranks: from stage to take
};

void copy(std::byte* destination, const std::byte* source, std::size_t bytes) {
  if (destination != source) std::memcpy(destination, source, bytes);
}

class Pass {
 public:
  Pass(Cells& cells, const Route& route)
      : cells_(cells),
        shape_(cells.shape),
        route_(route),
        topology_(route.topology),
        schedule_(route.schedule),
        rings_(shape_, schedule_, topology_),
        alone_(topology_.neighbours().size() == 1),
        lends_inputs_(may_lend(cells.input_owner)),
        lends_results_(may_lend(cells.result_owner)) {}

  void run() {
    const std::size_t steps = schedule_.steps();
    const std::size_t take_beat = (schedule_.relays() ? settle_beat : combine_beat) + 1;
    for (std::size_t beat = 0; beat < steps + take_beat; ++beat) {
      const auto run_stage = [&](void (Pass::*stage)(std::size_t), std::size_t delay) {
        if (beat >= delay && beat - delay < steps) (this->*stage)(beat - delay);
      };
      // After the last offer and before the first take, no rank reads another's buffers.
      if (beat < steps + offer_beat || beat >= take_beat) {
        route_.buffers.start_beat(route_.for_neighbours, rail_ ? &rail_->network() : nullptr);
      }
      if (rail_ != nullptr) {
        run_stage(&Pass::expect, 0);
        run_stage(&Pass::offer, offer_beat);
      }
      if (!alone_) run_stage(&Pass::stage, 0);
      if (rail_ != nullptr) {
        run_stage(&Pass::release, release_beat);
        run_stage(&Pass::combine, combine_beat);
        if (schedule_.relays()) run_stage(&Pass::settle, settle_beat);
      }
      run_stage(&Pass::take, take_beat);
      route_.buffers.end_beat();
    }
  }

 private:
  // What this rank's rail has under way for one step.
  struct Flight {
    std::vector<const std::byte*> partials;  // of this host, by block; null if it has none
    std::unique_ptr<Request> sends;
    std::unique_ptr<Request> receives;
    std::unique_ptr<Request> relayed;
  };

  void stage(std::size_t step) {
    for (int rail = 0; rail < topology_.rails; ++rail) {
      if (rail == place_ && shape_.reduces()) continue;  // its own rail's are not staged
      for (int block = 0; block < schedule_.blocks(); ++block) {
        for_each_cell(step, rail, block, [&](Cell cell, std::size_t at) {
          const int source = shape_.pattern == Pattern::broadcast ? shape_.root : cell.row;
          if (!shape_.reduces() && source != topology_.neighbours()[place_]) return;
          std::byte* shared =
              (shape_.reduces() ? inputs(place_, step, rail, block) : results(rail, step, block)) +
              at * shape_.input_bytes;
          copy(shared, cells_.read(cell, shared), cell.slice.size() * shape_.input_bytes);
        });
      }
    }
  }

  void expect(std::size_t step) {
    if (schedule_.is_small()) return;
    flight(step).receives = rail_->network().receive(Tag::partial, first_receives(step));
  }

  void offer(std::size_t step) {
    auto& partials = flight(step).partials;
    partials.assign(schedule_.blocks(), nullptr);
    std::vector<Transfer> sends;
    for (int distance = 1; distance <= hosts_; ++distance) {
      const int to = (host_ + distance) % hosts_;
      const auto block = schedule_.sent(host_, to);
      if (!block || count(step, *block) == 0) continue;
      if (partials[*block] == nullptr) partials[*block] = make_partials(step, *block);
      if (to == host_) continue;
      sends.push_back({to, partials[*block], count(step, *block) * shape_.partial_bytes});
    }
    if (schedule_.is_small()) return rail_->open(route_.for_hosts, sends, first_receives(step));
    if (step == 0) rail_->open(route_.for_hosts, {}, {});
    flight(step).sends = rail_->network().send(Tag::partial, sends);
  }

  // The results may take the place of the inputs, so those must have left first.
  void release(std::size_t step) {
    finish(flight(step).sends);
    if (!schedule_.needs_relay(host_)) return;
    std::vector<Transfer> receives;
    for (int from = 0; from < hosts_; ++from) {
      if (from == host_ || count(step, from) == 0) continue;
      receives.push_back({from, destination(step, from), count(step, from) * shape_.result_bytes});
    }
    flight(step).relayed = rail_->network().receive(Tag::result, receives);
  }

  void combine(std::size_t step) {
    finish(flight(step).receives);
    const int block = schedule_.blocks() > 1 ? host_ : 0;
    if (count(step, block) == 0) return;
    if (shape_.reduces()) {
      terms_.clear();
      for (int from = 0; from < hosts_; ++from) {
        terms_.push_back(from == host_ ? flight(step).partials[block] : incoming(step, from));
      }
      cells_.combine_hosts(terms_, destination(step, block), count(step, block));
    }
    if (!schedule_.relays()) return;
    std::vector<Transfer> sends;
    for (int distance = 1; distance < hosts_; ++distance) {
      const int to = (host_ + distance) % hosts_;
      if (!schedule_.needs_relay(to)) continue;
      sends.push_back({to, finished(step, block), count(step, block) * shape_.result_bytes});
    }
    flight(step).sends = rail_->network().send(Tag::result, sends);
  }

  void settle(std::size_t step) {
    finish(flight(step).relayed);
    finish(flight(step).sends);
  }

  void take(std::size_t step) {
    for (int rail = 0; rail < topology_.rails; ++rail) {
      for (int block = 0; block < schedule_.blocks(); ++block) {
        if (shape_.pattern == Pattern::reduce_scatter && block != host_) continue;
        for_each_cell(step, rail, block, [&](Cell cell, std::size_t at) {
          const std::byte* start = alone_ ? finished(step, block) : results(rail, step, block);
          cells_.write(cell, start + at * shape_.result_bytes);
        });
      }
    }
  }

  const std::byte* make_partials(std::size_t step, int block) {
    std::byte* const partials =
        shape_.reduces() ? outgoing(step, block) : results(place_, step, block);
    if (!alone_ && !shape_.reduces()) return partials;  // they were staged there
    const bool plain = alone_ && !shape_.converts;
    if (plain && lends_inputs_ && schedule_.cells(block) == 1) {
      return cells_.read(schedule_.cell(step, place_, block, 0), partials);
    }
    for_each_cell(step, place_, block, [&](Cell cell, std::size_t at) {
      std::byte* output = partials + at * shape_.partial_bytes;
      if (plain) {
        return copy(output, cells_.read(cell, output), cell.slice.size() * shape_.input_bytes);
      }
      terms_.clear();
      for (int place = 0; place < std::ssize(topology_.neighbours()); ++place) {
        std::byte* staged = inputs(place, step, place_, block) + at * shape_.input_bytes;
        terms_.push_back(place == place_ ? cells_.read(cell, staged) : staged);
      }
      cells_.combine_ranks(terms_, output, cell.slice.size());
    });
    return partials;
  }

  std::vector<Transfer> first_receives(std::size_t step) {
    std::vector<Transfer> receives;
    for (int from = 0; from < hosts_; ++from) {
      const auto block = schedule_.sent(from, host_);
      if (from == host_ || !block || count(step, *block) == 0) continue;
      receives.push_back({from, shape_.reduces() ? incoming(step, from) : destination(step, *block),
                          count(step, *block) * shape_.partial_bytes});
    }
    return receives;
  }

  // Where a block's results are put.
  std::byte* destination(std::size_t step, int block) {
    std::byte* place = alone_ && lends_results_ && schedule_.cells(block) == 1
                           ? cells_.destination(schedule_.cell(step, place_, block, 0))
                           : nullptr;
    return place != nullptr ? place : results(place_, step, block);
  }
  // Where they are in the end. Unless they are combined, this host's own stay where they were.
  const std::byte* finished(std::size_t step, int block) {
    const std::byte* own = shape_.reduces() ? nullptr : flight(step).partials[block];
    return own != nullptr ? own : destination(step, block);
  }

  // Calls visit(cell, its start in the block), unless the block is empty.
  template <class Visit>
  void for_each_cell(std::size_t step, int rail, int block, const Visit& visit) const {
    for (int index = 0; index < schedule_.cells(block); ++index) {
      const Cell cell = schedule_.cell(step, rail, block, index);
      if (cell.slice.size() > 0) visit(cell, index * cell.slice.size());
    }
  }

  void finish(std::unique_ptr<Request>& request) const {
    if (request) rail_->finish(*request, route_.for_hosts);
    request.reset();
  }

  bool may_lend(const std::shared_ptr<const void>& owner) const {
    return owner != nullptr || (rail_ != nullptr && rail_->network().can_cancel());
  }
  Flight& flight(std::size_t step) { return flights_[step % most_beats]; }
  std::size_t count(std::size_t step, int block) const {
    return schedule_.count(step, place_, block);
  }

  std::byte* inputs(int place, std::size_t step, int rail, int block) const {
    return route_.buffers.of(place) + rings_.inputs.at(step) +
           (rail * schedule_.share() + schedule_.offset(block)) * shape_.input_bytes;
  }
  std::byte* outgoing(std::size_t step, int block) const {
    return route_.buffers.of(place_) + rings_.outgoing.at(step) +
           schedule_.offset(block) * shape_.partial_bytes;
  }
  std::byte* incoming(std::size_t step, int from) const {
    return route_.buffers.of(place_) + rings_.incoming.at(step) +
           from * rings_.own * shape_.partial_bytes;
  }
  std::byte* results(int rail, std::size_t step, int block) const {
    return route_.buffers.of(rail) + rings_.results.at(step) +
           schedule_.offset(block) * shape_.result_bytes;
  }

  Cells& cells_;
  const Shape& shape_;
  const Route& route_;
  const Topology& topology_;
  const Schedule& schedule_;
  Rail* const rail_ = route_.rail;
  const int hosts_ = topology_.host_count();
  const int host_ = topology_.host;
  const int place_ = topology_.place;
  const Rings rings_;
  const bool alone_;
  const bool lends_inputs_;
  const bool lends_results_;
  std::vector<const void*> terms_;
  std::array<Flight, most_beats> flights_;
};

}  // namespace

std::size_t buffer_bytes(const Shape& shape, const Schedule& schedule, const Topology& topology) {
  return Rings(shape, schedule, topology).results.end();
}

void run_pass(Cells& cells, const Route& route) { Pass(cells, route).run(); }

}  // namespace brigade::hierarchical
