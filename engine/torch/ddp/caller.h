// Has the thread that called backward clean up after a failure, before its script goes on.
//
// Autograd has no hook for that. It skips its callbacks after an error, and with GPUs the error
// reaches the caller while other threads still hold the backward. A cleanup on those threads would
// race the script, which may already be clearing the gradients, and would be queued on the wrong
// stream.
//
// Any thread may call these. A cleanup must not throw, since the backward's own error comes next.
#pragma once

#include <pybind11/pybind11.h>

#include <functional>

namespace torch::autograd {
struct Node;
}

namespace brigade::ddp {

// Wraps the `run_backward` of autograd's engine, through which Python starts every backward.
pybind11::cpp_function with_cleanup(pybind11::object run_backward);

// From one of autograd's hooks: how many backwards that Python started are running, one inside the
// other. That is 2 under a reentrant checkpoint, and 0 in a backward that C++ started.
int python_call_depth();

// From one of autograd's final callbacks: the node of another backward that started this one, or
// null. The callback runs on whichever thread ends the backward, which need not be that node's.
torch::autograd::Node* starting_node();

using Cleanup = std::function<void()>;

// From one of autograd's hooks. If the running backward raises, its caller runs `cleanup`, with
// the GIL. So does the caller of each enclosing backward that raises. Returns false if one of these
// backwards has raised already. A backward that C++ starts does not pass through with_cleanup(),
// and runs no cleanup.
[[nodiscard]] bool on_failure(const Cleanup& cleanup);

}  // namespace brigade::ddp
