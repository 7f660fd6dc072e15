#include "torch/bindings.h"

#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <tuple>

#include "bucket/saved_plan.h"
#include "core/system.h"
#include "torch/ddp/caller.h"
#include "torch/ddp/reducer.h"
#include "torch/gil.h"

namespace brigade {
namespace {

namespace py = pybind11;
using ddp::AutogradReducer;

using Named = std::vector<std::pair<std::string, at::Tensor>>;
// The name, the tensor, whether it normalises, and whether its gradient is sparse.
using Described = std::vector<std::tuple<std::string, at::Tensor, bool, bool>>;
using BufferSource = std::function<std::optional<ddp::ModuleState>()>;
using ActivityProbe = std::function<std::optional<std::pair<std::optional<std::uint64_t>, bool>>()>;

std::vector<ddp::NamedTensor> named(const Named& pairs) {
  std::vector<ddp::NamedTensor> tensors;
  tensors.reserve(pairs.size());
  for (const auto& [name, tensor] : pairs) tensors.push_back({name, tensor});
  return tensors;
}

Named pairs(const std::vector<ddp::NamedTensor>& tensors) {
  Named result;
  for (const auto& [name, tensor] : tensors) result.emplace_back(name, tensor);
  return result;
}

std::unique_ptr<ddp::Model> make_model(const Described& described, const Options& options,
                                       bool changed) {
  std::vector<ddp::ParameterInfo> parameters;
  for (const auto& [name, tensor, normalization, sparse] : described) {
    parameters.push_back({{name, tensor}, normalization, sparse});
  }
  return std::make_unique<ddp::Model>(parameters, options, changed);
}

// Its destructor joins threads. A forked child has none of them, and leaves it be.
std::shared_ptr<AutogradReducer> make_reducer(const Described& parameters, const Options& options,
                                              bool changed,
                                              const std::function<void()>& follow_model,
                                              const BufferSource& buffers,
                                              const ActivityProbe& probe) {
  ddp::Owner callbacks{follow_model,
                       [buffers]() -> std::optional<ddp::Buffers::List> {
                         auto state = buffers();
                         if (!state) return std::nullopt;
                         return std::move(state->buffers);
                       },
                       [probe]() -> std::optional<GpuActivity> {
                         const auto seen = probe();
                         if (!seen) return std::nullopt;
                         return GpuActivity{seen->first, seen->second};
                       }};
  return {new AutogradReducer(make_model(parameters, options, changed), std::move(callbacks)),
          [owner = getpid()](AutogradReducer* reducer) {
            if (getpid() != owner) return;
            const WithoutGil unlocked;
            delete reducer;
          }};
}

void bind_options(py::module_& module) {
  py::enum_<DType>(module, "DType").value("fp16", DType::fp16).value("bf16", DType::bf16);
  py::enum_<Accumulate>(module, "Accumulate")
      .value("fp32", Accumulate::fp32)
      .value("native", Accumulate::native);
  py::class_<Options>(module, "Options")
      .def(py::init())
      .def_readwrite("bucket_bytes", &Options::bucket_bytes)
      .def_readwrite("bucket_tensors", &Options::bucket_tensors)
      .def_readwrite("bucket_splits", &Options::bucket_splits)
      .def_readwrite("bucket_auto", &Options::bucket_auto)
      .def("set_plan",
           [](Options& self, const std::string& text) { self.plan = decode_plan(text, "plan"); })
      .def_readwrite("average", &Options::average)
      .def_readwrite("accumulate", &Options::accumulate)
      .def_readwrite("wire_dtype", &Options::wire_dtype)
      .def_readwrite("wire_allow", &Options::wire_allow)
      .def_readwrite("wire_deny", &Options::wire_deny);
}

}  // namespace

void bind_reducer(py::module_& module) {
  bind_options(module);
  module.def("write_file", &write_file);
  module.def("overwrite", &ddp::overwrite);
  module.def("with_cleanup", &ddp::with_cleanup);
  module.def("check_plan", [](const std::string& text, const std::string& source) {
    return encode_plan(decode_plan(text, source));
  });
  py::class_<ddp::ModuleState>(module, "ModuleState")
      .def(py::init(&ddp::walk))
      .def_property_readonly("parameters",
                             [](const ddp::ModuleState& self) { return pairs(self.parameters); })
      .def_property_readonly("buffers",
                             [](const ddp::ModuleState& self) { return pairs(self.buffers); });
  using Self = AutogradReducer;
  const py::call_guard<py::gil_scoped_release> no_gil;
  py::class_<Self, std::shared_ptr<Self>>(module, "Reducer")
      .def(py::init(&make_reducer))
      .def(
          "connect",
          [](Self& self, std::shared_ptr<Group> group, const Named& state) {
            self.connect(std::move(group), named(state));
          },
          no_gil)
      .def("connect_buffers", &Self::connect_buffers, no_gil)
      .def(
          "broadcast",
          [](Self& self, const Named& tensors, int root) { self.broadcast(named(tensors), root); },
          no_gil)
      .def("tracks", &Self::tracks, no_gil)
      .def(
          "track",
          [](Self& self, const Described& parameters, const Options& options) {
            self.track(make_model(parameters, options, true));
          },
          no_gil)
      .def("renew_accumulators", &Self::renew_accumulators, no_gil)
      .def("adopt_model", &Self::adopt_model, no_gil)
      .def("take_fresh_buffers", &Self::take_fresh_buffers, no_gil)
      .def("take_copied_buffers", &Self::take_copied_buffers, no_gil)
      .def("take_buffers_together", &Self::take_buffers_together, no_gil)
      .def(
          "owed_buffers",
          [](Self& self, const ddp::ModuleState& state) { return pairs(self.owed_buffers(state)); },
          no_gil)
      .def("set_comm_hook",
           [](Self& self, py::object hook) {
             ddp::CommHook wrapped(std::move(hook));
             const py::gil_scoped_release unlocked;
             self.set_comm_hook(std::move(wrapped));
           })
      .def(
          "add_forward",
          [](Self& self, std::vector<at::Tensor> outputs, std::optional<std::uint64_t> first_node,
             bool synchronizes, std::optional<std::vector<at::Tensor>> candidates) {
            self.add_forward({std::move(outputs), first_node, synchronizes, std::move(candidates)});
          },
          no_gil)
      .def("disarm", &Self::disarm)
      .def("drop_hold", &Self::drop_hold, no_gil)
      .def("observe", &Self::observe, no_gil)
      .def("unobserve", &Self::unobserve, no_gil)
      .def("check_replicas_every", &Self::check_replicas_every)
      .def(
          "set_attendance",
          [](Self& self, int divisor, int root) {
            self.set_attendance({{divisor, root}});
          },
          no_gil)
      .def(
          "clear_attendance", [](Self& self) { self.set_attendance({}); }, no_gil)
      .def("has_attendance", &Self::has_attendance, no_gil)
      .def("serve", &Self::serve, no_gil)
      .def(
          "plan",
          [](Self& self) {
            const auto plan = self.plan();
            return plan ? std::optional(encode_plan(*plan)) : std::nullopt;
          },
          no_gil)
      .def("transport", &Self::transport, no_gil)
      .def("buckets", &Self::buckets, no_gil)
      .def_property_readonly("armed", &Self::armed)
      .def_property_readonly("rounds", &Self::rounds);
}

}  // namespace brigade
