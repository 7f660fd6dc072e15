#include "torch/bindings.h"

#include <pybind11/chrono.h>
#include <torch/csrc/utils/pybind.h>

#include "torch/backend/nccl.h"
#include "torch/backend/process_group.h"

namespace brigade {

void bind_backend(pybind11::module_& module) {
  namespace py = pybind11;
  using backend::Backend;
  using backend::BackendOptions;
  using Options = c10::intrusive_ptr<Backend::Options>;

  bind_futures(module);
  module.def("abort_together", &backend::abort_together, py::call_guard<py::gil_scoped_release>());

  // split_group deep-copies the parent's options.
  py::class_<BackendOptions, Backend::Options, c10::intrusive_ptr<BackendOptions>>(module,
                                                                                   "BackendOptions")
      .def(py::init<std::chrono::milliseconds>())
      .def("__deepcopy__", [](const BackendOptions& options, const py::dict& /*memo*/) {
        return c10::make_intrusive<BackendOptions>(options);
      });

  py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(module, "Backend")
      .def(py::init([](const TorchStore& store, std::shared_ptr<Group> group,
                       const std::optional<Options>& options, Backend* parent) {
        const py::gil_scoped_release released;
        return c10::make_intrusive<Backend>(store, std::move(group), options.value_or(Options()),
                                            parent);
      }))
      .def_property_readonly("group", &Backend::group)
      .def_property_readonly("exchanged", &Backend::exchanged)
      .def("connect", &Backend::connect, py::call_guard<py::gil_scoped_release>())
      .def_property_readonly("options", &Backend::getBackendOptions)
      .def("meet", &Backend::meet, py::call_guard<py::gil_scoped_release>())
      .def("leave", &Backend::leave)
      .def_property_readonly("nccl", &Backend::nccl)
      .def_property_readonly("nccl_options", &Backend::nccl_options)
      .def("extend_nccl_timeout", &Backend::extend_nccl_timeout)
      // new_group calls this on the ranks that it leaves out, which have nothing to do.
      .def("perform_nocolor_split", [](const Backend&, const py::object& /*device*/) {});

  // Python sees a plain ProcessGroup, which batch_isend_irecv insists on.
  module.def(
      "make_process_group",
      [](const TorchStore& store, int rank, int size) -> c10::intrusive_ptr<c10d::ProcessGroup> {
        return c10::make_intrusive<backend::ProcessGroup>(store, rank, size);
      });
  module.def("use_backend", [](c10d::ProcessGroup& group, Backend* backend, c10d::Backend* front) {
    dynamic_cast<backend::ProcessGroup&>(group).use(
        c10::intrusive_ptr<Backend>::reclaim_copy(backend),
        c10::intrusive_ptr<c10d::Backend>::reclaim_copy(front));
  });
}

}  // namespace brigade
