// brigade._mpi: the only module that links libmpi, so that the package imports without it.
#include <brigade/error.h>
#include <dlfcn.h>
#include <pybind11/chrono.h>
#include <pybind11/stl.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <cstring>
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

std::string library_path() {
  Dl_info library{};
  return dladdr(reinterpret_cast<void*>(&MPI_Init_thread), &library) != 0 ? library.dli_fname : "";
}

// Its first line, such as "Open MPI v4.1.4, package: ...". MPI need not be running.
std::string library_version() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  MPI_Get_library_version(text.data(), &length);
  return {text.data(), std::strcspn(text.data(), "\n")};
}

// MPI_Init waits for every rank with no deadline, and its thread must be the one that finalises.
// So that is a thread of its own, which sleeps in between.
struct MpiLife {
  std::promise<void> started;
  std::promise<void> ending;
  pid_t process = getpid();
  int level = Environment::read().mpi_serialized ? MPI_THREAD_SERIALIZED : MPI_THREAD_MULTIPLE;
  std::thread thread = start_thread("MPI", [this] {
    int provided = 0;
    MPI_Init_thread(nullptr, nullptr, level, &provided);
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

  // Open MPI's plugins use libmpi's symbols without linking it, and Python loads modules privately.
  dlopen(library_path().c_str(), RTLD_NOW | RTLD_GLOBAL | RTLD_NOLOAD);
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
class World {
 public:
  // Starts MPI, unless something else has. Collective. The launcher may not have told its `size`.
  World(int rank, std::optional<int> told_size, Timeout timeout) {
    Membership members = Group("world", rank, first_ranks(rank + 1), timeout).members;
    members.wait_policy.interrupt = python_interrupt();
    start_mpi(members);

    int own = 0;
    int level = 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &own);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Query_thread(&level);
    has_all_threads = level == MPI_THREAD_MULTIPLE;
    // An MPI that does not know the launcher takes each process for a job of its own.
    if (own != rank || (told_size ? size != told_size : size == 1)) {
      throw UsageError(cat("the launcher started this process as rank ", rank,
                           told_size ? cat(" of ", *told_size) : "", ", but MPI sees rank ", own,
                           " of ", size, ". Use the launcher of the MPI that brigade was built ",
                           "with (", library_version(), ")",
                           told_size ? "."
                                     : ". Or set RANK, WORLD_SIZE, MASTER_ADDR and "
                                       "MASTER_PORT, as a job of one rank must here."));
    }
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

  module.def("library_path", &brigade::library_path);
  module.def("library_version", &brigade::library_version);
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
