#include "torch/group.h"

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <c10/util/thread_name.h>
#include <pybind11/chrono.h>
#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <utility>

#include "core/caller.h"
#include "core/process.h"
#include "torch/bindings.h"
#include "torch/gil.h"
#include "torch/gloo_network.h"
#include "torch/internals.h"
#include "torch/trace.h"

namespace brigade {
namespace {

// Those run a GPU's backward while its caller waits. A thread that a hook starts inherits the name.
bool is_autograds_thread() {
  return c10::getThreadName().starts_with("pt_autograd") &&
         internals::get_current_graph_task_id() != -1;
}

}  // namespace

GpuBlock allocate_on_gpu(int gpu, std::size_t bytes) {
  const internals::NoModesGuard no_modes;
  const c10::Device device(at::kCUDA, static_cast<c10::DeviceIndex>(gpu));
  try {
    const at::Tensor block =
        at::empty({static_cast<std::int64_t>(bytes)}, at::dtype(at::kByte).device(device));
    return {{block.data_ptr(), [held = block.storage()](void*) {}},
            internals::current_cuda_stream(device)};
  } catch (const c10::OutOfMemoryError& error) {
    throw Error(cat("cannot allocate ", describe_bytes(bytes), " on ", device, ": ",
                    error.what_without_backtrace()));
  }
}

std::shared_ptr<Group> make_group(std::string name, int rank, std::vector<int> global_ranks,
                                  Timeout timeout) {
  callers::recognise_deputies(is_autograds_thread);
  auto group = std::make_unique<Group>(std::move(name), rank, std::move(global_ranks), timeout);
  group->compute_threads = at::get_num_threads();
  group->gpu_allocator = allocate_on_gpu;
  return owned_by_this_process(std::move(group));
}

void meet(Group& group, const TorchStore& store, const Group* parent) {
  Membership& members = group.members;
  group.interrupt = python_interrupt();
  members.wait_policy = members.wait_policy.checking(group.interrupt);
  group.rendezvous = store_rendezvous(adapt_store(store, members), members);
  if (parent != nullptr) {
    group.watch_within(*parent);
    group.connect_mpi = parent->connect_mpi;
  } else {
    group.watch(python_surroundings(store));
  }
  group.connect_gloo = [store](Group& whole, std::span<const int> ranks) {
    const auto prefix = cat("part ", ranks.front(), " of ", ranks.size());
    const Membership part = whole.members.part(ranks);
    return gloo_network(
        std::make_shared<Gloo>(c10::make_intrusive<c10d::PrefixStore>(prefix, store), part),
        first_ranks(part.size()));
  };
}

void bind_group(pybind11::module_& module) {
  namespace py = pybind11;
  using py::literals::operator""_a;

  const py::call_guard<py::gil_scoped_release> no_gil;
  py::class_<Group, std::shared_ptr<Group>>(module, "Group")
      .def(py::init(&make_group))
      .def("meet", &meet, "store"_a, "parent"_a = nullptr, no_gil)
      .def("regroup", &Group::regroup, no_gil)
      .def("abort", &Group::abort, no_gil)
      .def("set_timeout",
           [](Group& group, std::chrono::milliseconds timeout) {
             group.generation->timeout = timeout;
           })
      .def("expect_restores", [](Group& group) { group.generation->restores_weights = true; })
      .def("read_settings",
           [](Group& group) {
             group.environment = Environment::read();
             group.compute_threads = at::get_num_threads();
           })
      .def_property_readonly("generation",
                             [](const Group& group) { return group.generation->number; })
      .def_property_readonly("name", [](const Group& group) { return group.members.name; })
      .def_property_readonly("rank", [](const Group& group) { return group.members.rank; })
      .def_property_readonly("global_ranks",
                             [](const Group& group) { return group.members.global_ranks; })
      .def_property_readonly(
          "timeout", [](const Group& group) { return group.members.wait_policy.timeout.now(); })
      .def("configure_nccl",
           [](Group& group, std::map<std::string, int> numbers, std::string net_name) {
             group.nccl_settings = {std::move(numbers), std::move(net_name)};
           })
      .def("consult", [](Group& group, const std::string& mine, const py::function& decide) {
        const py::gil_scoped_release released;
        return group.rendezvous->consult(mine, [&](std::span<const std::string> all) {
          const py::gil_scoped_acquire gil;
          return decide(std::vector(all.begin(), all.end())).cast<std::vector<std::string>>();
        });
      });
}

}  // namespace brigade
