// Waiting and Python's global lock.
#pragma once

#include <pybind11/pybind11.h>

#include <functional>
#include <optional>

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

// A WaitPolicy::interrupt that runs Python's signal handlers, so that Ctrl-C ends a wait. Only the
// main thread handles signals, so the others leave the GIL alone.
inline std::function<void()> python_interrupt() {
  const pybind11::gil_scoped_acquire gil;
  const auto main = pybind11::module_::import("threading").attr("main_thread")().attr("ident");
  return [main = main.cast<unsigned long>()] {
    if (PyThread_get_thread_ident() != main || Py_IsInitialized() == 0) return;
    const pybind11::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw pybind11::error_already_set();
  };
}

}  // namespace brigade
