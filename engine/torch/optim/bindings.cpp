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

// One parameter's state, which a step or a load replaces.
struct Holder {
  std::shared_ptr<State> state;
};

// A share that a failed step or a lost GPU has left unreadable equals nothing, so a load replaces
// it.
bool are_equal(const State& a, const State& b) try {
  return a.steps == b.steps && a.form.has == b.form.has &&
         std::ranges::all_of(optimizer::all_arrays,
                             [&](auto array) { return a.read(array) == b.read(array); });
} catch (const Error&) {
  return false;
}

// Each array is dense and on the host, and they are all alike. They are copied, as the script may
// write to them later. A share that has those very values stays in place.
void load(Holder& self, double steps, const std::array<std::optional<at::Tensor>, 4>& arrays) {
  optimizer::WholeState::Arrays addresses{};
  optimizer::Form form;
  for (const optimizer::Array array : optimizer::all_arrays) {
    const auto& tensor = arrays.at(array);
    if (!tensor) continue;
    addresses[array] = tensor->const_data_ptr();
    form.type = ddp::number_type(tensor->scalar_type()).value_or(form.type);
    form.count = tensor->nbytes() / size_of(form.type);
    form.has[array] = true;
  }
  const optimizer::WholeState given(form, steps, addresses, nullptr);
  if (const auto share = std::dynamic_pointer_cast<optimizer::Share>(self.state)) {
    const py::gil_scoped_release unlocked;
    if (are_equal(*share, given)) return;
  }
  self.state = form.has.any() ? optimizer::WholeState::copy_of(given) : nullptr;
}

// `into` is dense and on the host. It takes as many of the first elements as it has room for.
void read_array(const Holder& self, std::uint8_t array, const at::Tensor& into) {
  const auto state = self.state;
  TORCH_CHECK(state && into.nbytes() <= state->form.bytes(state->form.whole()));
  const py::gil_scoped_release unlocked;
  state->read(optimizer::Array{array}, {0, into.nbytes() / size_of(state->form.type)},
              into.mutable_data_ptr());
}

void leave_copy(const Holder& self) {
  const auto share = std::dynamic_pointer_cast<optimizer::Share>(self.state);
  const py::gil_scoped_release unlocked;
  if (share) share->arena().leave_copy();
}

// It makes no Python object for a gradient: see script_has_seen() in flat.cpp.
std::vector<std::optional<bool>> sparse_gradients(const std::vector<at::Tensor>& parameters) {
  std::vector<std::optional<bool>> found;
  for (const at::Tensor& parameter : parameters) {
    const at::Tensor& gradient = parameter.grad();
    found.push_back(gradient.defined() ? std::optional(gradient.is_sparse()) : std::nullopt);
  }
  return found;
}

void bind_state(py::module_& module) {
  const auto steps = [](const Holder& self) { return self.state ? self.state->steps : 0; };
  const auto has = [](const Holder& self, std::size_t array) {
    return self.state && self.state->form.has.test(array);
  };
  py::class_<Holder>(module, "OptimizerState")
      .def(py::init())
      .def_property_readonly("steps", steps)
      .def("has", has)
      .def("read", &read_array)
      .def("load", &load)
      .def("leave_copy", &leave_copy);
  module.def("sparse_gradients", &sparse_gradients);
  module.def("checksum_of_dense", [](const at::Tensor& tensor) {
    return optimizer::checksum_of_bytes(tensor.const_data_ptr(), tensor.nbytes());
  });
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
using Items = std::vector<std::tuple<at::Tensor, std::size_t, std::size_t, Holder*>>;

// The holders get their new states, and `stepped` its parameters, before any Python code can run.
py::tuple take_step(optim::Stepper& self, const Wrappers& reducers,
                    const std::vector<at::Tensor>& parameters, const Items& given,
                    const std::vector<Holder*>& idle,
                    const std::vector<std::pair<Hyperparameters, std::string>>& groups,
                    bool master_weights, const optim::Custom& custom,
                    std::optional<double> max_grad_norm, double loss_scale, bool skip,
                    std::optional<double> eps, bool has_peers, py::list stepped) {
  std::vector<optim::Wrapper> wrappers;
  for (const auto& [reducer, joining] : reducers) wrappers.push_back({reducer, joining});
  std::vector<optim::Item> items;
  items.reserve(given.size());
  for (const auto& [parameter, group, place, holder] : given) {
    items.push_back({parameter, group, place, holder->state});
  }
  optim::Request request{{}, master_weights, custom, {max_grad_norm, loss_scale, skip, eps}};
  request.options.may_be_cut_later = has_peers;
  for (const auto& [values, text] : groups) request.groups.push_back({values, text});
  for (const Holder* holder : idle) request.idle.push_back(holder->state);
  std::optional<double> norm;
  std::exception_ptr error;
  try {
    const py::gil_scoped_release unlocked;
    norm = self.step(wrappers, parameters, items, std::move(request));
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  py::list figures;
  for (std::size_t i = 0; i < items.size(); ++i) {
    const optim::Item& item = items[i];
    if (!item.stepped) continue;
    std::get<Holder*>(given[i])->state = item.state;
    stepped.append(item.parameter);
    if (item.figures) figures.append(py::make_tuple(*item.figures, item.ranks));
  }
  if (error) std::rethrow_exception(error);
  return py::make_tuple(norm, figures);
}

}  // namespace

void bind_optimizer(py::module_& module) {
  bind_state(module);
  bind_settings(module);
  py::class_<optim::Stepper>(module, "Stepper").def(py::init()).def("step", &take_step);
}

}  // namespace brigade
