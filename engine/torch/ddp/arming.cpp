#include "torch/ddp/arming.h"

#include <algorithm>

namespace brigade::ddp {
namespace {

// Nothing tells when a graph is dropped without a backward. Older forwards are still known by the
// hooks on their outputs.
constexpr std::size_t most_spans = 1024;

}  // namespace

void Arming::add_forward(std::uint64_t first_node, bool synchronizes) {
  if (!synchronizes && !follows_no_sync()) return;
  auto& spans = synchronizes ? synchronized_ : unsynchronized_;
  spans.push_back(NodeSpan::since(first_node));
  if (spans.size() > most_spans) spans.pop_front();
  if (!synchronizes) return;
  has_spans_ = true;
  arm(State::by_forward);
}

void Arming::arm(State state) {
  state_ = state;
  if (!sums_) unsynchronized_.clear();
}

bool Arming::admits(const Graph& graph) {
  const auto crossed = [&](const NodeSpan& span) { return graph.crosses(span); };
  if (state_ == State::by_hand || is_crossed_by(graph)) return true;
  if (std::ranges::any_of(unsynchronized_, crossed)) disarm();
  return armed();
}

bool Arming::is_crossed_by(const Graph& graph) const {
  return std::ranges::any_of(synchronized_,
                             [&](const NodeSpan& span) { return graph.crosses(span); });
}

void Arming::forget_freed(const Graph& graph) {
  if (graph.is_retained()) return;
  std::erase_if(synchronized_, [&](const NodeSpan& span) { return graph.crosses(span); });
  has_spans_ = !synchronized_.empty();
}

}  // namespace brigade::ddp
