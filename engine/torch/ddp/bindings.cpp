// The reducer as Python sees it. _C.pyi has the signatures.
#include "torch/bindings.h"

#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <tuple>

#include "bucket/saved_plan.h"
#include "core/system.h"
#include "core/thread.h"
#include "torch/ddp/closing.h"
#include "torch/ddp/gpu_calls.h"
#include "torch/ddp/leased.h"
#include "torch/ddp/reducer.h"
#include "torch/gil.h"

namespace pybind11::detail {

// A NamedTensor is a pair in Python.
template <>
struct type_caster<brigade::ddp::NamedTensor> {
  PYBIND11_TYPE_CASTER(brigade::ddp::NamedTensor, const_name("tuple[str, Tensor]"));

  bool load(handle source, bool /*convert*/) {
    std::tie(value.name, value.tensor) = source.cast<std::pair<std::string, at::Tensor>>();
    return true;
  }
  static handle cast(const brigade::ddp::NamedTensor& named, return_value_policy, handle) {
    return pybind11::make_tuple(named.name, named.tensor).release();
  }
};

// A ParameterInfo is a name, a tensor, whether it normalises, and whether its gradient is sparse.
template <>
struct type_caster<brigade::ddp::ParameterInfo> {
  PYBIND11_TYPE_CASTER(brigade::ddp::ParameterInfo, const_name("tuple[str, Tensor, bool, bool]"));

  bool load(handle source, bool /*convert*/) {
    std::tie(value.name, value.tensor, value.normalization, value.sparse) =
        source.cast<std::tuple<std::string, at::Tensor, bool, bool>>();
    return true;
  }
};

}  // namespace pybind11::detail

namespace brigade {
namespace {

namespace py = pybind11;
using namespace ddp;

// A reducer's destructor joins threads. A forked child has none of them, so it never destroys the
// reducer. One of those threads runs Python, and so may be the one that drops the reducer.
std::shared_ptr<AutogradReducer> make_reducer(const std::vector<ParameterInfo>& parameters,
                                              const Options& options, bool changed,
                                              bool compares_unfrozen, const Owner& owner) {
  const UnfreezeRule rule = compares_unfrozen ? UnfreezeRule::compared : UnfreezeRule::synchronized;
  return {new AutogradReducer(std::make_unique<Model>(parameters, options, changed, rule), owner),
          [process = getpid()](AutogradReducer* reducer) {
            if (getpid() != process) return;
            if (Mailbox::is_listening_thread())
              return start_thread("closing a wrapper", [reducer] { delete reducer; }).detach();
            const WithoutGil unlocked;
            delete reducer;
          }};
}

// A method of the reducer, out of a function that takes its Replica or its Participants first.
template <class Result, class Part, class... Arguments>
auto locked(Result (*function)(Part&, Arguments...)) {
  return [function](AutogradReducer& self, Arguments... arguments) {
    const py::gil_scoped_release unlocked;
    const auto bound = [&](Part& part) { return function(part, arguments...); };
    if constexpr (std::is_same_v<Part, Replica>) {
      return self.with_replica(bound);
    } else {
      return self.with_participants(bound);
    }
  };
}

using Parts = std::array<double, 5>;
Parts parts_of(const monitor::Split& split) {
  return {split.step, split.before, split.backward, split.communication, split.waiting};
}

void bind_values(py::module_& module) {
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
  py::class_<ModuleState>(module, "ModuleState")
      .def(py::init(&walk))
      .def_readonly("parameters", &ModuleState::parameters)
      .def_readonly("buffers", &ModuleState::buffers);
  py::class_<Owner>(module, "Owner")
      .def(py::init<decltype(Owner::follow_model), decltype(Owner::connect),
                    decltype(Owner::buffers), decltype(Owner::static_graph),
                    decltype(Owner::groups), decltype(Owner::abort_collectives)>());
}

}  // namespace

void bind_reducer(py::module_& module) {
  bind_values(module);
  module.def("write_file", &write_file);
  module.def("fingerprint", [](py::handle model) { return py::bytes(fingerprint(model)); });
  module.def("prepare_for_gpus", [](bool native_allocator) {
    prepare_gpu_leases(native_allocator);
    observe_gpu_calls(&AutogradReducer::before_collective);
  });
  module.def("share_launch_order",
             [](Group& group, const c10::intrusive_ptr<c10d::ProcessGroup>& torchs) {
               group.launch_order = launch_order_of(*torchs);
             });
  module.def("with_cleanup", &with_cleanup);
  module.def("check_plan", [](const std::string& text, const std::string& source) {
    return encode_plan(decode_plan(text, source));
  });

  using Self = AutogradReducer;
  using Log = std::shared_ptr<monitor::RoundLog>;
  const py::call_guard<py::gil_scoped_release> no_gil;
  py::class_<Self, std::shared_ptr<Self>> reducer(module, "Reducer");
  reducer.def(py::init(&make_reducer))
      .def("connect", &Self::connect, no_gil)
      .def("disconnect", &Self::disconnect, no_gil)
      .def("connect_buffers", &Self::connect_buffers, no_gil)
      .def("share_buffers", &Self::share_buffers, no_gil)
      .def("leave", &Self::leave, no_gil)
      .def("tracks", &Self::tracks, no_gil)
      .def("track", &Self::track, no_gil)
      .def("take_buffers", &Self::take_buffers, no_gil)
      .def("take_buffers_together", &Self::take_buffers_together, no_gil)
      .def("add_forward", &Self::add_forward, no_gil)
      .def("has_grown", &Self::has_grown, no_gil)
      .def("close_stale_round", &Self::close_stale_round, no_gil)
      .def("disarm", &Self::disarm)
      .def("drop_keep_alive", &Self::drop_keep_alive, no_gil)
      .def_property_readonly("follows_no_sync", &Self::follows_no_sync)
      .def_property_readonly("has_run_alone", &Self::has_run_alone)
      .def_property_readonly("rounds", &Self::rounds);

  reducer
      .def(
          "adopt_model", [](Self& self) { self.run_empty_round(Cause::changed_model); }, no_gil)
      .def(
          "shadow_round", [](Self& self) { self.run_empty_round(Cause::join); }, no_gil);

  const auto def_locked = [&](const char* name, auto function) {
    reducer.def(name, locked(+function));
  };
  def_locked("parameters", [](Replica& self) { return self.model->named(); });
  def_locked("renew_accumulators", [](Replica& self) {
    for (const Parameter& one : self.model->parameters()) internals::renew_accumulator(one.tensor);
  });
  def_locked("broadcast", [](Replica& self, const std::vector<NamedTensor>& tensors, int root) {
    sync_tensors(*self.channel, tensors, root);
  });

  def_locked("set_comm_hook",
             [](Replica& self, const CommHook::Function& hook) { self.comm_hook.emplace(hook); });
  def_locked("observe", [](Replica& self, const Log& log, double eps,
                           const std::optional<at::Tensor>& factor) {
    self.monitoring.logs.insert(log);
    self.monitoring.eps = eps;
    self.monitoring.eps_factor = factor.value_or(at::Tensor());
  });
  def_locked("unobserve", [](Replica& self, const Log& log) { self.monitoring.logs.erase(log); });
  def_locked("check_replicas_every",
             [](Participants& self, std::uint64_t n) { self.drift.whole_every = n; });
  def_locked("set_join", [](Replica& self, int divisor, int source) {
    self.join = {divisor, source};
  });
  def_locked("clear_join", [](Replica& self) { self.join.reset(); });
  def_locked("has_join", [](Replica& self) { return self.join.has_value(); });
  def_locked("plan", [](Replica& self) {
    return self.bucket_reducer
               ? std::optional(encode_plan(self.bucket_reducer->planner().describe()))
               : std::nullopt;
  });
  def_locked("timings", [](Participants& self) {
    const monitor::Timings* timings = self.timer.timings();
    const auto recent = timings ? timings->recent() : std::nullopt;
    return recent ? std::optional(std::pair(parts_of(recent->medians), recent->slowest))
                  : std::nullopt;
  });
  def_locked("total_times", [](Participants& self) {
    const monitor::Timings* timings = self.timer.timings();
    std::vector<Parts> totals;
    if (timings) std::ranges::transform(timings->totals(), std::back_inserter(totals), parts_of);
    return std::pair(timings ? timings->steps() : 0, totals);
  });
  def_locked("stragglers", [](Participants& self, std::size_t first) {
    const monitor::Timings* timings = self.timer.timings();
    std::vector<std::pair<std::vector<int>, std::string>> found;
    for (; timings && first < timings->findings().size(); ++first)
      found.emplace_back(timings->findings()[first].ranks, timings->findings()[first].text);
    return found;
  });
  def_locked("transport", [](Replica& self, const at::Tensor& parameter) {
    return self.channel->transport(device_id(parameter.device())).name();
  });
}

}  // namespace brigade
