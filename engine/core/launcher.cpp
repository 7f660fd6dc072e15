#include "core/launcher.h"

#include <brigade/error.h>

#include <array>
#include <limits>

#include "core/text.h"

namespace brigade {
namespace {

constexpr std::int64_t most_ranks = std::numeric_limits<int>::max();

// The variables of a launcher. Those that it lacks are null.
struct Names {
  const char* rank;
  const char* size;
  const char* local_rank;
};

constexpr std::array other_launchers{
    Names{"MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK"},  // MVAPICH
    Names{"JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_LOCAL_RANK"},     // jsrun
    Names{"FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID"},
    Names{"PALS_RANKID", nullptr, "PALS_LOCAL_RANKID"},  // Cray's mpiexec
    Names{"ALPS_APP_PE", nullptr, nullptr},              // Cray's aprun
    Names{"PMI_ID", nullptr, nullptr},
    Names{"PMIX_RANK", nullptr, nullptr},
};

// The first name in a Slurm host list: "gpu[07-09,12],cpu3" begins with "gpu07".
std::string first_host(const std::string& list) {
  std::string host;
  for (std::size_t at = 0; at < list.size() && list[at] != ','; ++at) {
    if (list[at] != '[') {
      host += list[at];
      continue;
    }
    const auto close = list.find(']', at);
    if (close == std::string::npos) {
      throw UsageError(cat("SLURM_STEP_NODELIST=", list, " is not a list of hosts."));
    }
    host += list.substr(at + 1, list.find_first_of("-,]", at) - at - 1);
    at = close;
  }
  return host;
}

class Detector {
 public:
  explicit Detector(const Variables& variables) : get_(variables) {}

  Launch detect() const {
    Launch launch = get_("RANK") && get_("WORLD_SIZE") ? torchrun() : outer_launcher();
    // A rank on its own needs no address, and those that it inherited may be another job's.
    if (launch.size == 1 && !launch.store_is_served)
      return {launch.launcher, 0, 1, launch.local_rank};
    // Ranks that srun has put on one host meet on loopback, where no other host can reach them.
    const bool one_host = launch.launcher == Launcher::srun && !launch.address;
    if (auto address = get_("MASTER_ADDR"); address && !one_host) {
      launch.address = std::move(address);
      launch.serves_directory.reset();
    }
    if (get_("MASTER_PORT")) launch.port = static_cast<int>(number("MASTER_PORT", 1, 65535));
    if (launch.launcher == Launcher::torchrun && !(launch.address && launch.port)) {
      throw UsageError(cat("RANK and WORLD_SIZE are set, but ",
                           launch.address ? "MASTER_PORT" : "MASTER_ADDR",
                           " is not. Set it, or start the job with torchrun, mpirun or srun."));
    }
    return launch;
  }

 private:
  Launch torchrun() const {
    Launch launch = read(Launcher::torchrun, {"RANK", "WORLD_SIZE", "LOCAL_RANK"});
    launch.store_is_served = get_("TORCHELASTIC_USE_AGENT_STORE") == "True";
    if (get_("TORCHELASTIC_RUN_ID")) return launch;

    // A wrapper script may have copied the launcher's values, or a stale shell contradict them.
    Launch outer = outer_launcher();
    if (outer.size.value_or(outer.rank + 1) > launch.size) {
      throw UsageError(cat("WORLD_SIZE is ", *launch.size, ", but ",
                           outer.launcher == Launcher::srun ? "srun" : "mpirun", " started ",
                           outer.size ? "" : "at least ", outer.size.value_or(outer.rank + 1),
                           " ranks. Unset RANK and WORLD_SIZE."));
    }
    // Under the other launchers, these variables are the way to do without MPI.
    if (outer.launcher == Launcher::other) return launch;
    return outer.rank == launch.rank && outer.size == launch.size ? outer : launch;
  }

  Launch outer_launcher() const {
    if (get_("OMPI_COMM_WORLD_RANK")) {
      return read(Launcher::mpirun,
                  {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"});
    }
    // srun --mpi=pmi2 sets PMI_RANK too, but only MPICH's and Intel's mpirun set MPI_LOCALRANKID.
    if (get_("PMI_RANK") && (get_("MPI_LOCALRANKID") || !in_slurm_step())) {
      return read(Launcher::mpirun, {"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"});
    }
    // These come before srun, which may have started their daemons.
    for (const Names& names : other_launchers) {
      if (get_(names.rank) && !is_sruns(names)) return read(Launcher::other, names);
    }
    if (in_slurm_step()) return srun();
    if (get_("WORLD_SIZE").value_or("1") != "1" && !get_("RANK")) {
      throw UsageError("WORLD_SIZE is set, but RANK is not. Set both or neither.");
    }
    return {};
  }

  // srun's own MPI plugins set some of those variables too.
  bool is_sruns(const Names& names) const {
    return names.size == nullptr && in_slurm_step() && get_(names.rank) == get_("SLURM_PROCID") &&
           (get_("PMIX_NAMESPACE").value_or("slurm.").starts_with("slurm."));
  }

  // A batch script has a task's variables too, but no step. Slurm's own steps, such as the shell
  // of salloc, have the highest ids.
  bool in_slurm_step() const {
    return get_("SLURM_PROCID") && get_("SLURM_STEP_ID") &&
           number("SLURM_STEP_ID", -16, 0xffffffff) % 0x100000000U < 0xfffffff0U;
  }

  Launch srun() const {
    // SLURM_NTASKS may be left over from the allocation.
    const char* size = get_("SLURM_STEP_NUM_TASKS") ? "SLURM_STEP_NUM_TASKS" : "SLURM_NTASKS";
    Launch launch = read(Launcher::srun, {"SLURM_PROCID", size, "SLURM_LOCALID"});
    const auto job = number("SLURM_JOB_ID", 0, 0xffffffff);
    const auto step = number("SLURM_STEP_ID", 0, 0xffffffff);
    launch.job = cat(job, ".", step);
    // Below the ports that Linux hands out by itself, and different for neighbouring ids.
    launch.port = static_cast<int>(20000 + (job * 101 + step) % 12007);
    const auto hosts = text("SLURM_STEP_NODELIST");
    if (first_host(hosts) == hosts) return launch;
    launch.address = first_host(hosts);
    // The list is sorted, whatever the order of the ranks.
    if (get_("SLURM_HOSTFILE") ||
        get_("SLURM_DISTRIBUTION").value_or("").starts_with("arbitrary")) {
      launch.serves_directory = text("SLURM_NODEID") == "0" && launch.local_rank == 0;
    }
    return launch;
  }

  Launch read(Launcher launcher, const Names& names) const {
    Launch launch{launcher, 0, std::nullopt};
    if (names.size != nullptr) launch.size = static_cast<int>(number(names.size, 1, most_ranks));
    launch.rank = static_cast<int>(number(names.rank, 0, launch.size.value_or(most_ranks) - 1));
    if (names.local_rank != nullptr && get_(names.local_rank)) {
      launch.local_rank = static_cast<int>(number(names.local_rank, 0, most_ranks));
    }
    return launch;
  }

  std::string text(const char* name) const {
    const auto value = get_(name);
    if (!value)
      throw UsageError(cat("the launcher set some of its variables, but not ", name, "."));
    return *value;
  }

  std::uint64_t number(const char* name, std::int64_t least, std::int64_t most) const {
    return parse_variable(name, text(name), least, most, "a number");
  }

  const Variables& get_;
};

}  // namespace

Launch detect_launch(const Variables& variables) { return Detector(variables).detect(); }

}  // namespace brigade
