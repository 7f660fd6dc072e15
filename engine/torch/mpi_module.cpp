// brigade._mpi: the only module that links libmpi, so that the package imports without it.
#include <brigade/error.h>
#include <dlfcn.h>
#include <pybind11/chrono.h>
#include <pybind11/stl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <future>
#include <thread>
#include <utility>

#include "core/process.h"
#include "core/thread.h"
#include "torch/gil.h"
#include "transport/group.h"
#include "transport/mpi/network.h"

namespace brigade {
namespace {

// Open MPI's plugins use libmpi's symbols without linking it, and Python loads modules privately.
void expose_libmpi() {
  Dl_info library{};
  if (dladdr(reinterpret_cast<void*>(&MPI_Init_thread), &library) != 0) {
    dlopen(library.dli_fname, RTLD_NOW | RTLD_GLOBAL | RTLD_NOLOAD);
  }
}

// MPI_Init waits for every rank with no deadline, and its thread must be the one that finalises.
// So that is a thread of its own, which sleeps in between.
struct MpiLife {
  std::promise<void> started;
  std::promise<void> ending;
  pid_t process = getpid();
  std::thread thread = start_thread("MPI", [this] {
    int provided = 0;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &provided);
    started.set_value();
    ending.get_future().wait();
    int ended = 0;
    MPI_Finalized(&ended);
    if (ended == 0) MPI_Finalize();
  });

  // MPI_Finalize waits for every rank too. A rank that fails skips it, and mpirun ends the job.
  static void end(int status, void* pointer) {
    auto* life = static_cast<MpiLife*>(pointer);
    if (status != 0 || getpid() != life->process) return;
    life->ending.set_value();
    life->thread.join();
  }
};

void start_mpi(const Membership& members) {
  int started = 0;
  int ended = 0;
  MPI_Initialized(&started);
  MPI_Finalized(&ended);
  if (ended != 0) throw UsageError("brigade.init() needs MPI, which was already finalized.");
  if (started != 0) return;

  expose_libmpi();
  auto* life = new MpiLife;  // for as long as the process lives
  const auto ready = life->started.get_future();
  const auto timeout_message = [&] {
    return cat(members.describe(members.rank), " is starting MPI, but not every rank called ",
               "brigade.init()");
  };
  Fault fault;
  wait_until([&] { return ready.wait_for(std::chrono::seconds(0)) == std::future_status::ready; },
             timeout_message, members.wait_policy, fault);
  on_exit(&MpiLife::end, life);
}

// All the processes that mpirun started.
class World : public std::enable_shared_from_this<World> {
 public:
  // Starts MPI, unless something else has. Collective.
  World(int rank, int size, Timeout timeout) : rank_(rank) {
    Membership members = Group("world", rank, first_ranks(size), timeout).members;
    members.wait_policy.interrupt = python_interrupt();
    start_mpi(members);

    int seen = 0;
    MPI_Comm_size(MPI_COMM_WORLD, &seen);
    if (seen != size) {
      throw UsageError(cat("mpirun started ", size, " ranks, but MPI sees ", seen,
                           ". Use the mpirun of the MPI that brigade was built with."));
    }
    auto network = mpi::open_network(MPI_COMM_WORLD, members);
    comm_ = mpi::communicator_of(*network);
    rendezvous_ = network_rendezvous(std::move(network), members);
  }

  std::vector<std::string> all_gather(const std::string& mine) {
    return rendezvous_->all_gather(mine);
  }

  // Lets the group's channels run over MPI.
  void serve(Group& group) {
    group.connect_mpi = [world = shared_from_this(), &group](std::span<const int> part) {
      mpi::require_threads();
      const Membership members = group.members.part(part);
      // This meeting has a deadline, which open_part lacks. Ranks are nearly always numbered as
      // mpirun numbers them, and then none needs a list.
      const auto list = group.rendezvous->consult(
          std::to_string(world->rank_), [&](std::span<const std::string> all) {
            const auto same = [](const std::string& a, int b) { return a == std::to_string(b); };
            const bool alike = std::ranges::equal(all, group.members.global_ranks, same);
            return std::vector(all.size(), alike ? "" : join_fields(all));
          });
      std::vector<int> places = members.global_ranks;
      if (!list.empty()) {
        const auto all = split_fields(list);
        std::ranges::transform(part, places.begin(), [&](int r) { return std::stoi(all.at(r)); });
      }
      return mpi::open_part(world->comm_, places, members);
    };
  }

 private:
  int rank_;
  MPI_Comm comm_ = MPI_COMM_NULL;  // lives as long as the rendezvous
  std::unique_ptr<Rendezvous> rendezvous_;
};

}  // namespace
}  // namespace brigade

PYBIND11_MODULE(_mpi, module) {
  namespace py = pybind11;
  using brigade::World;
  py::module_::import("brigade._C");  // for Group and the errors

  py::class_<World, std::shared_ptr<World>>(module, "World")
      .def(py::init([](int rank, int size, brigade::Timeout timeout) {
        const py::gil_scoped_release released;
        return brigade::owned_by_this_process(std::make_unique<World>(rank, size, timeout));
      }))
      .def("all_gather", &World::all_gather, py::call_guard<py::gil_scoped_release>())
      .def("serve", &World::serve);
}
