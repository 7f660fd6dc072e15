// brigade._mpi: the only module that links libmpi, so that the package imports without it.
#include <pybind11/chrono.h>
#include <pybind11/stl.h>

#include "core/process.h"
#include "torch/gil.h"
#include "transport/group.h"
#include "transport/mpi/network.h"
#include "transport/mpi/world.h"

namespace brigade {
namespace {

constexpr mpi::Caller caller{
    "brigade.init()",
    "set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, as a job of one rank must here."};

// All the processes that mpirun started.
class World {
 public:
  // Starts MPI, unless something else has. Collective. The launcher may not have told its `size`.
  World(int rank, std::optional<int> told_size, Timeout timeout) {
    Membership members = Group("world", rank, first_ranks(rank + 1), timeout).members;
    members.wait_policy.interrupt = python_interrupt();
    size = mpi::join_world(members, told_size, caller);

    int level = 0;
    MPI_Query_thread(&level);
    has_all_threads = level == MPI_THREAD_MULTIPLE;
    members.global_ranks = first_ranks(size);
    context_ = std::make_shared<mpi::Context>(MPI_COMM_WORLD, members);
    rendezvous_ = context_->rendezvous(members);
  }

  std::vector<std::string> all_gather(const std::string& mine) {
    return rendezvous_->all_gather(mine);
  }

  // Lets the group's channels run over MPI.
  void serve(Group& group) { group.connect_mpi = context_->connector(); }

  int size = 0;
  bool has_all_threads = false;  // MPI_THREAD_MULTIPLE

 private:
  std::shared_ptr<mpi::Context> context_;
  std::unique_ptr<Rendezvous> rendezvous_;
};

}  // namespace
}  // namespace brigade

PYBIND11_MODULE(_mpi, module) {
  namespace py = pybind11;
  using brigade::World;
  py::module_::import("brigade._C");  // for Group and the errors

  module.def("library_path", &brigade::mpi::library_path);
  module.def("library_version", &brigade::mpi::library_version);
  py::class_<World, std::shared_ptr<World>>(module, "World")
      .def(py::init([](int rank, std::optional<int> size, brigade::Timeout timeout) {
        const py::gil_scoped_release released;
        return brigade::owned_by_this_process(std::make_unique<World>(rank, size, timeout));
      }))
      .def_readonly("size", &World::size)
      .def_readonly("has_all_threads", &World::has_all_threads)
      .def("all_gather", &World::all_gather, py::call_guard<py::gil_scoped_release>())
      .def("serve", &World::serve);
}
