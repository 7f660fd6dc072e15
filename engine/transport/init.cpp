// brigade::init(): from what the launcher says to the job's communicator.
#include <brigade/communicator.h>
#include <brigade/error.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <optional>

#include "core/launcher.h"
#include "transport/group.h"

#ifdef BRIGADE_HAS_MPI
#include <mpi.h>

#include "transport/mpi/communicator.h"
#include "transport/mpi/world.h"
#endif

namespace brigade {
namespace {

// For a job of one rank.
class OwnRendezvous final : public Rendezvous {
 public:
  std::string consult(const std::string& mine, const Decide& decide) override {
    return decide({&mine, 1}).front();
  }
};

Communicator alone(Timeout timeout) {
  auto group = std::make_shared<Group>("world", 0, first_ranks(1), timeout);
  group->rendezvous = std::make_shared<OwnRendezvous>();
  return Communicator(group);
}

// Only PyTorch's store needs an address, so one that is missing or wrong must not count.
std::optional<std::string> launchers_variable(const char* name) {
  return std::string_view(name).starts_with("MASTER_") ? "1" : environment_variable(name);
}

UsageError cannot_join(const Launch& launch, const char* reason) {
  return UsageError(cat("this process was started as rank ", launch.rank,
                        launch.size ? cat(" of ", *launch.size) : "",
                        ", but brigade::init() joins a job through MPI, and ", reason));
}

#ifdef BRIGADE_HAS_MPI

constexpr mpi::Caller caller{"brigade::init()",
                             "set RANK=0 and WORLD_SIZE=1, if this job has one rank."};

// Without one of these, MPI would abort or take each rank for a job of its own.
bool srun_serves_mpi() {
  return environment_variable("PMIX_RANK") || environment_variable("PMI_RANK");
}

// The mpirun of MPICH and its kin leaves the ranks of other hosts running when one exits with an
// error. It ends them only for MPI_Abort, which this program has no other way to call.
void abort_job_on_failure() {
  if (!environment_variable("MPI_LOCALRANKID")) return;
  static const pid_t process = getpid();
  const auto end = [](int status, void* /*unused*/) {
    if (status == 0 || getpid() != process || !mpi::is_running()) return;
    std::fflush(nullptr);
    MPI_Abort(MPI_COMM_WORLD, status);
  };
  on_exit(end, nullptr);
}

Communicator join_job(const Launch& launch, const Membership& members, Timeout timeout) {
  const bool starts_mpi = !mpi::is_running();
  if (starts_mpi) {
    if (launch.size == 1) return alone(timeout);
    if (launch.launcher == Launcher::torchrun) {
      throw cannot_join(launch,
                        "RANK and WORLD_SIZE, as torchrun sets them, give it no way to. Start the "
                        "program with mpirun or srun, and without those two.");
    }
    if (launch.launcher == Launcher::srun && !srun_serves_mpi()) {
      throw cannot_join(launch,
                        "this srun does not serve MPI. Give it --mpi=pmix or --mpi=pmi2, whichever "
                        "your MPI speaks, or use mpirun within the allocation.");
    }
  }
  // A program that has started MPI may have a launcher that leaves no trace.
  if (launch.launcher != Launcher::none) mpi::join_world(members, launch.size, caller);
  if (starts_mpi) abort_job_on_failure();
  return mpi::world_communicator(timeout);
}

#else

Communicator join_job(const Launch& launch, const Membership& /*members*/, Timeout timeout) {
  if (launch.size == 1) return alone(timeout);
  throw cannot_join(launch,
                    "this brigade was built without it. Install MPI's development package, and "
                    "build brigade again.");
}

#endif

// MPI starts only once, so the first attempt to join decides.
struct Job {
  std::mutex mutex;
  std::optional<Communicator> world;
  std::chrono::milliseconds timeout{};
  std::exception_ptr failure;
};

}  // namespace

Communicator init(Timeout timeout) {
  static Job& job = *new Job;  // never destroyed, so that static objects may use it to the end
  const std::lock_guard lock(job.mutex);
  if (job.failure) std::rethrow_exception(job.failure);
  if (job.world) {
    if (timeout.value_or(job.timeout) == job.timeout) return *job.world;
    throw UsageError(cat("brigade::init() has joined the job with a timeout of ",
                         describe_seconds(job.timeout), ", and cannot change it to ",
                         describe_seconds(*timeout), ". Give it to the first call."));
  }

  const Launch launch = detect_launch(launchers_variable);
  const Membership members =
      Group("world", launch.rank, first_ranks(launch.rank + 1), timeout).members;
  job.timeout = members.wait_policy.timeout.now();
  try {
    return job.world.emplace(join_job(launch, members, timeout));
  } catch (const std::exception&) {
    job.failure = std::current_exception();
    throw;
  }
}

}  // namespace brigade
