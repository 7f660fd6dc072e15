// What can be seen of the graph that a backward is running.
//
// NodeSpan and Graph are values, and making one cannot fail.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

namespace brigade::ddp {

// The nodes that one thread made between two moments.
struct NodeSpan {
  // Up to now, on this thread.
  static NodeSpan since(std::uint64_t begin);

  std::uint64_t thread = 0;
  std::uint64_t begin = 0;
  std::uint64_t end = 0;
};

// A reentrant checkpoint runs a backward inside another, and each has a graph of its own.
class Graph {
 public:
  // From one of autograd's hooks. It reads every node of the innermost backward.
  Graph();
  // Tells the backwards apart without reading them. It is -1 outside any.
  static int running_id();

  // Whether one of the graph's nodes lies in the span.
  bool crosses(const NodeSpan& span) const;
  bool is_retained() const { return retained_; }
  // Whether this backward may run the script's code: hooks that are not brigade's, on nodes or on
  // saved tensors, a dispatch mode, or autograd functions that torch.compile did not make. That
  // code can read and change any gradient or weight while backward runs.
  bool runs_user_code() const { return runs_user_code_; }
  // Whether torch.compile made part of the graph.
  bool is_compiled() const { return compiled_; }

 private:
  std::vector<std::pair<std::uint64_t, std::uint64_t>> nodes_;  // thread and number, ascending
  bool retained_;
  bool runs_user_code_ = false;
  bool compiled_ = false;
};

inline bool inside_backward() { return Graph::running_id() != -1; }

}  // namespace brigade::ddp
