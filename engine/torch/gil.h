// Waiting and Python's global lock.
#pragma once

#include <pybind11/pybind11.h>

#include <csignal>
#include <functional>
#include <optional>

#include "core/interrupt.h"

namespace brigade {

// Releases the GIL for a scope, if this thread holds it. A destructor that joins threads needs
// that: any thread may run it, and the ones that it joins take the GIL to free tensors.
class WithoutGil {
 public:
  WithoutGil() {
    if (Py_IsInitialized() != 0 && PyGILState_Check() != 0) released_.emplace();
  }

 private:
  std::optional<pybind11::gil_scoped_release> released_;
};

// A WaitPolicy::interrupt that raises KeyboardInterrupt for Ctrl-C, if Python's default handler
// would. A script's own handlers run when the call has returned, as they may make collectives or
// read what the call is changing. Any Python code would run them here, so this calls only builtins.
// Only the main thread handles signals, so the others leave the GIL alone.
inline std::function<void()> python_interrupt() {
  namespace py = pybind11;
  const py::gil_scoped_acquire gil;
  const auto main = py::module_::import("threading").attr("main_thread")().attr("ident");
  // The module keeps both for as long as there is an interpreter.
  const auto signals = py::module_::import("_signal");
  const py::handle get_handler = py::getattr(signals, "getsignal");
  const py::handle default_handler = py::getattr(signals, "default_int_handler");
  return [main = main.cast<unsigned long>(), get_handler, default_handler] {
    if (PyThread_get_thread_ident() != main || Py_IsInitialized() == 0) return;
    if (Uninterrupted::is_active()) return;
    const py::gil_scoped_acquire gil;
    if (!get_handler(SIGINT).is(default_handler) || PyOS_InterruptOccurred() == 0) return;
    PyErr_SetNone(PyExc_KeyboardInterrupt);
    throw py::error_already_set();
  };
}

}  // namespace brigade
