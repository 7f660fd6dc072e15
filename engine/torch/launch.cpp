#include <pybind11/chrono.h>
#include <pybind11/stl.h>

#include <array>

#include "core/launcher.h"
#include "kernels/cpu/kernels.h"
#include "torch/bindings.h"

namespace brigade {

void bind_launch(pybind11::module_& module) {
  pybind11::class_<Launch>(module, "Launch")
      .def_property_readonly("under_mpirun",
                             [](const Launch& launch) {
                               return launch.launcher == Launcher::mpirun ||
                                      (launch.launcher == Launcher::other && launch.size != 1);
                             })
      .def_property_readonly("launcher",
                             [](const Launch& launch) {
                               constexpr std::array names{"plain python", "torchrun", "mpirun",
                                                          "srun", "an MPI launcher"};
                               return names.at(static_cast<std::size_t>(launch.launcher));
                             })
      .def_readonly("rank", &Launch::rank)
      .def_readonly("size", &Launch::size)
      .def_readonly("local_rank", &Launch::local_rank)
      .def_readonly("address", &Launch::address)
      .def_readonly("port", &Launch::port)
      .def_readonly("serves_directory", &Launch::serves_directory)
      .def_readonly("store_is_served", &Launch::store_is_served)
      .def_readonly("job", &Launch::job);
  module.def("detect_launch", [] { return detect_launch(); });
  module.def("instruction_set", &cpu::instruction_set);
  module.def("default_timeout", [] { return Environment::read().timeout; });
}

}  // namespace brigade
