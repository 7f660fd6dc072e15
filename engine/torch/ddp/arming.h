// Decides whether a backward that reaches a parameter is one that averages.
//
// Stock DDP is armed by a forward outside no_sync(), and the next such backward averages, whatever
// it went through. That is the default here too. But the graph tells more, because autograd numbers
// its nodes as it makes them, and so each forward has a span of numbers. A backward through the
// span of a synchronised forward averages, armed or not. A backward that only crosses spans of
// no_sync() does not, unless the reducer was armed after those forwards: a script for stock may
// count on that.
//
// An Arming is used under its reducer's lock, but for the calls that say otherwise. No call fails.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>

#include "torch/ddp/graph.h"

namespace brigade::ddp {

class Arming {
 public:
  // `sums` is average=False. Reducing a gradient twice leaves a mean as it is, but multiplies a
  // sum. So with sums a forward under no_sync() never averages, even if a synchronised one follows
  // it.
  explicit Arming(bool sums) : sums_(sums) {}

  // After a forward that recorded gradients, on its thread. `first_node` is autograd's sequence
  // number from before the forward.
  void add_forward(std::uint64_t first_node, bool synchronizes);
  // For a framework that arms the reducer itself. No span overrules that.
  void arm_by_hand() { arm(State::by_hand); }

  // The next four need no lock.
  void disarm() { state_ = State::unarmed; }
  bool armed() const { return state_ != State::unarmed; }
  // Whether a forward under no_sync() could yet keep a backward from averaging.
  bool follows_no_sync() const { return armed() || sums_; }
  bool may_average() const { return armed() || has_spans_; }

  // Whether this backward averages. If no_sync() keeps it from averaging, the reducer is disarmed.
  bool admits(const Graph& graph);
  // Whether this backward goes through a synchronised forward.
  bool is_crossed_by(const Graph& graph) const;
  // Forgets the forwards that an averaging backward frees. What is left of their nodes, such as a
  // cached view of a weight, may turn up in any later graph.
  void forget_freed(const Graph& graph);

 private:
  enum class State : std::uint8_t { unarmed, by_forward, by_hand };

  void arm(State state);

  const bool sums_;
  std::atomic<State> state_{State::unarmed};
  std::atomic<bool> has_spans_{false};  // `synchronized_` is not empty
  std::deque<NodeSpan> synchronized_;
  std::deque<NodeSpan> unsynchronized_;  // that no later synchronised forward has overruled
};

}  // namespace brigade::ddp
