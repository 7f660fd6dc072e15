// Each part of brigade._C adds its own names to the module.
#pragma once

#include <pybind11/pybind11.h>

namespace brigade {

void bind_errors(pybind11::module_& module);
void bind_group(pybind11::module_& module);
void bind_launch(pybind11::module_& module);
void bind_trace(pybind11::module_& module);
void bind_backend(pybind11::module_& module);
void bind_futures(pybind11::module_& module);  // of the backend
void bind_reducer(pybind11::module_& module);
void bind_monitor(pybind11::module_& module);
void bind_optimizer(pybind11::module_& module);

}  // namespace brigade
