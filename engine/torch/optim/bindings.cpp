// The optimizer as Python sees it. _C.pyi has the signatures.
#include "torch/bindings.h"

#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "torch/optim/stepper.h"

namespace brigade {
namespace {

namespace py = pybind11;
using optimizer::State;

// Each array is dense and on the host, and they are all alike.
std::shared_ptr<State> whole_state(double steps,
                                   const std::array<std::optional<at::Tensor>, 4>& arrays) {
  optimizer::WholeState::Arrays addresses{};
  DType type{};
  std::size_t count = 0;
  for (const optimizer::Array array : optimizer::all_arrays) {
    const auto& tensor = arrays.at(array);
    if (!tensor) continue;
    addresses[array] = tensor->const_data_ptr();
    type = ddp::number_type(tensor->scalar_type()).value_or(type);
    count = tensor->nbytes() / size_of(type);
  }
  return std::make_shared<optimizer::WholeState>(
      count, type, steps, addresses, std::make_shared<std::decay_t<decltype(arrays)>>(arrays));
}

void bind_state(py::module_& module) {
  const py::call_guard<py::gil_scoped_release> no_gil;
  const auto read = [](const State& self, std::uint8_t array, const at::Tensor& into) {
    TORCH_CHECK(into.nbytes() == self.form.bytes(self.form.whole()));
    self.read(optimizer::Array{array}, self.form.whole(), into.mutable_data_ptr());
  };
  const auto equals = [](const State& self, const State& other) {
    return self.steps == other.steps && std::ranges::all_of(optimizer::all_arrays, [&](auto array) {
             return self.read(array) == other.read(array);
           });
  };
  const auto leave_copy = [](const State& self) {
    if (const auto* share = dynamic_cast<const optimizer::Share*>(&self))
      share->arena().leave_copy();
  };
  py::class_<State, std::shared_ptr<State>>(module, "OptimizerState")
      .def(py::init(&whole_state))
      .def_readonly("steps", &State::steps)
      .def("has", [](const State& self, std::size_t array) { return self.form.has.test(array); })
      .def("read", read, no_gil)
      .def("equals", equals, no_gil)
      .def("leave_copy", leave_copy, no_gil);
}

void bind_settings(py::module_& module) {
  using Values = Hyperparameters;
  py::enum_<Values::Algorithm>(module, "Algorithm")
      .value("adamw", Values::Algorithm::adamw)
      .value("adam", Values::Algorithm::adam)
      .value("sgd", Values::Algorithm::sgd);
  py::class_<Values>(module, "Hyperparameters")
      .def(py::init<Values::Algorithm, double, double, bool, double, double, double, bool, double,
                    double, bool>(),
           py::arg("algorithm"), py::arg("lr") = 0, py::arg("weight_decay") = 0,
           py::arg("maximize") = false, py::arg("beta1") = 0, py::arg("beta2") = 0,
           py::arg("eps") = 0, py::arg("amsgrad") = false, py::arg("momentum") = 0,
           py::arg("dampening") = 0, py::arg("nesterov") = false);
}

using Wrappers = std::vector<std::pair<std::shared_ptr<ddp::AutogradReducer>, bool>>;
using Items = std::vector<std::tuple<at::Tensor, std::size_t, std::size_t, py::object>>;

py::tuple take_step(optim::Stepper& self, const Wrappers& reducers,
                    const std::vector<at::Tensor>& parameters, const Items& given,
                    const std::vector<std::pair<Hyperparameters, std::string>>& groups,
                    bool master_weights, const optim::Custom& custom,
                    std::optional<double> max_grad_norm, double loss_scale, bool skip,
                    std::optional<double> eps, bool has_peers, const py::list& states) {
  std::vector<optim::Wrapper> wrappers;
  for (const auto& [reducer, joining] : reducers) wrappers.push_back({reducer, joining});
  std::vector<optim::Item> items;
  items.reserve(given.size());
  for (const auto& [parameter, group, place, state] : given) {
    items.push_back({parameter, group, place, state.cast<std::shared_ptr<State>>()});
  }
  optim::Request request{{}, master_weights, custom, {max_grad_norm, loss_scale, skip, eps}};
  request.options.may_be_cut_later = has_peers;
  for (const auto& [values, text] : groups) request.groups.push_back({values, text});
  std::optional<double> norm;
  {
    const py::gil_scoped_release unlocked;
    norm = self.step(wrappers, parameters, items, std::move(request));
  }
  py::list figures;
  for (const optim::Item& item : items) {
    if (!skip) states.attr("append")(item.state);
    if (item.figures) figures.append(py::make_tuple(*item.figures, item.ranks));
  }
  return py::make_tuple(norm, figures);
}

}  // namespace

void bind_optimizer(py::module_& module) {
  bind_state(module);
  bind_settings(module);
  py::class_<optim::Stepper>(module, "Stepper").def(py::init()).def("step", &take_step);
}

}  // namespace brigade
