#include "torch/bindings.h"

PYBIND11_MODULE(_C, module) {
  // Our signatures and base classes name its types.
  pybind11::module_::import("torch.distributed");

  brigade::bind_errors(module);
  brigade::bind_group(module);
  brigade::bind_launch(module);
  brigade::bind_trace(module);
  brigade::bind_backend(module);
  brigade::bind_reducer(module);
  brigade::bind_monitor(module);
  brigade::bind_optimizer(module);
}
