#include "transport/mpi/world.h"

#include <brigade/error.h>
#include <dlfcn.h>
#include <mpi.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <cstring>
#include <future>
#include <thread>

#include "core/thread.h"

namespace brigade::mpi {
namespace {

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

void start_mpi(const Membership& members, const char* caller) {
  int ended = 0;
  MPI_Finalized(&ended);
  if (ended != 0) throw UsageError(cat(caller, " needs MPI, which was already finalized."));
  if (is_running()) return;

  // Open MPI's plugins use libmpi's symbols without linking it, and Python loads modules privately.
  dlopen(library_path().c_str(), RTLD_NOW | RTLD_GLOBAL | RTLD_NOLOAD);
  auto* life = new MpiLife;  // for as long as the process lives
  const auto ready = life->started.get_future();
  const auto timeout_message = [&] {
    return cat(members.describe(members.rank), " is starting MPI, but not every rank called ",
               caller);
  };
  Fault fault;
  wait_until([&] { return is_ready(ready); }, timeout_message, members.wait_policy, fault);
  on_exit(&MpiLife::end, life);
}

}  // namespace

std::string library_path() {
  Dl_info library{};
  return dladdr(reinterpret_cast<void*>(&MPI_Init_thread), &library) != 0 ? library.dli_fname : "";
}

std::string library_version() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  MPI_Get_library_version(text.data(), &length);
  return {text.data(), std::strcspn(text.data(), "\n")};
}

bool is_running() {
  int started = 0;
  int ended = 0;
  MPI_Initialized(&started);
  MPI_Finalized(&ended);
  return started != 0 && ended == 0;
}

int join_world(const Membership& members, std::optional<int> told_size, const Caller& caller) {
  start_mpi(members, caller.name);
  const int rank = members.rank;
  int own = 0;
  int size = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &own);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  // An MPI that does not know the launcher takes each process for a job of its own.
  if (own == rank && (told_size ? size == told_size : size > 1)) return size;
  throw UsageError(cat("the launcher started this process as rank ", rank,
                       told_size ? cat(" of ", *told_size) : "", ", but MPI sees rank ", own,
                       " of ", size, ". Use the launcher of the MPI that brigade was built with (",
                       library_version(), ").", told_size ? "" : cat(" Or ", caller.without_mpi)));
}

}  // namespace brigade::mpi
