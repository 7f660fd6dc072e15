// A module's parameters and buffers, as they are at one moment.
#pragma once

#include <pybind11/pybind11.h>

#include <vector>

#include "torch/ddp/tensors.h"

namespace brigade::ddp {

// A tensor that has several names is listed once, under the first.
struct ModuleState {
  std::vector<NamedTensor> parameters;  // in the order of named_parameters()
  std::vector<NamedTensor> buffers;     // in the order of their names
};

// Leaves out the names that are in `ignored`. It needs the GIL. Each step makes this walk up to
// three times, and Python's own would take ten times as long. An exception that the module raises
// passes through.
ModuleState walk(pybind11::handle module, const pybind11::set& ignored);

// Bytes that change with any parameter's name, identity, shape or type. They cost less than a walk.
std::string fingerprint(pybind11::handle module);

}  // namespace brigade::ddp
