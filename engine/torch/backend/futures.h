#pragma once

#include <pybind11/pybind11.h>

namespace brigade::backend {

void bind_futures(pybind11::module_& module);

}  // namespace brigade::backend
