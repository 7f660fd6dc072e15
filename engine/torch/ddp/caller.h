// Has the thread that called backward clean up after a failure, before its script goes on.
//
// Autograd has no hook for that. It skips its callbacks after an error, and with GPUs the error
// reaches the caller while other threads still hold the backward. What they did then would race the
// script, which may already be clearing the gradients, and would be queued on the wrong stream.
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
// other. Under a reentrant checkpoint it is 2, and in a backward that C++ started it is 0.
int python_call_depth();

// From one of autograd's final callbacks: the node of another backward that started this one, or
// null. The callback runs on whichever thread ends the backward, which need not be that node's.
torch::autograd::Node* starting_node();

using Cleanup = std::function<void()>;

// From one of autograd's hooks. If the running backward raises, or one that it is nested in, the
// caller of each that does runs `cleanup`, with the GIL. False means that one has raised already.
// A backward that C++ starts does not pass through the wrapper, and runs no cleanup.
[[nodiscard]] bool on_failure(const Cleanup& cleanup);

}  // namespace brigade::ddp
