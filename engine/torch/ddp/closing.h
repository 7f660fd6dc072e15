// Closes the listeners' rounds when their backward ends.
//
//   It ends well                      One of autograd's final callbacks closes them.
//   It raises, and Python started it  The thread that called backward abandons them, before its
//                                     script goes on.
//   It raises, and C++ started it     They are abandoned when autograd frees the backward.
//
// Autograd has no hook for the second case. It skips its callbacks after an error, and with GPUs
// the error reaches the caller while other threads still hold the backward. A close on those
// threads would race the script, which may already be clearing the gradients, and would be queued
// on the wrong stream.
//
// Any thread may call these.
#pragma once

#include <atomic>
#include <memory>

#include "torch/ddp/autograd.h"

namespace brigade::ddp {

// Wraps the `run_backward` of autograd's engine, through which Python starts every backward.
pybind11::cpp_function with_cleanup(pybind11::object run_backward);

// From one of autograd's hooks: how many backwards that Python started are running, one inside the
// other. That is 2 under a reentrant checkpoint, and 0 in a backward that C++ started.
int python_call_depth();

// A listener's place in the backward that will close it. It lives until the close.
struct PendingClose {
  const std::shared_ptr<Listener> listener;
  // Whether the close is sure to come before the backward's caller gets control back. It is not if
  // C++ started the backward: after an error, such a backward closes only once autograd frees it.
  std::atomic<bool> guaranteed{false};
  // The listener has taken the backward for failed, and closed by itself. If the backward ends well
  // after all, its close throws.
  std::atomic<bool> cancelled{false};
};

// Has the listener closed when the running backward ends; if that is nested, as under reentrant
// checkpointing, when the outermost one ends. If the backward raises, the close abandons
// the round. If the backward has raised already, this call throws.
std::weak_ptr<PendingClose> close_after_backward(std::shared_ptr<Listener> listener);

}  // namespace brigade::ddp
