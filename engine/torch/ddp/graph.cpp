#include "torch/ddp/graph.h"

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>

#include <algorithm>

#include "torch/ddp/closing.h"
#include "torch/internals.h"

namespace brigade::ddp {

NodeSpan NodeSpan::since(std::uint64_t begin) {
  return {at::RecordFunction::currentThreadId(), begin, at::sequence_number::peek()};
}

// A nested backward cannot see the graph around it, which runs the script at least to start it.
Graph::Graph() : retained_(internals::get_current_graph_task_keep_graph()) {
  runs_user_code_ = python_call_depth() > 1 || internals::in_dispatch_mode() ||
                    internals::has_used_saved_tensor_hooks();
  const auto read = [&](torch::autograd::Node& node) {
    nodes_.emplace_back(node.thread_id(), node.sequence_nr());
    runs_user_code_ |= internals::has_foreign_hooks(node);
    if (!internals::is_custom(node)) return;
    const bool compiled = node.name().starts_with("CompiledFunction");
    compiled_ |= compiled;
    runs_user_code_ |= !compiled;
  };
  for (auto* node : *internals::get_current_graph_task_nodes_in_graph()) read(*node);
  // That set lacks a lone root.
  if (const auto running = internals::get_current_node()) read(*running);
  std::ranges::sort(nodes_);
}

int Graph::running_id() { return internals::get_current_graph_task_id(); }

bool Graph::crosses(const NodeSpan& span) const {
  const auto found = std::ranges::lower_bound(nodes_, std::pair(span.thread, span.begin));
  return found != nodes_.end() && *found < std::pair(span.thread, span.end);
}

}  // namespace brigade::ddp
