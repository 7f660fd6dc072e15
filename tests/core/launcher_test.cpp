#include "core/launcher.h"

#include <brigade/error.h>

#include <map>

#include "support/catch.h"

namespace brigade {
namespace {

using Settings = std::map<std::string, std::string>;

// The second's values win.
Settings operator+(const Settings& outer, Settings inner) {
  inner.insert(outer.begin(), outer.end());
  return inner;
}

Launch launch_with(const Settings& settings) {
  return detect_launch([&](const char* name) {
    return settings.contains(name) ? std::optional(settings.at(name)) : std::nullopt;
  });
}

std::string objection(const Settings& settings) {
  try {
    launch_with(settings);
  } catch (const UsageError& error) {
    return error.what();
  }
  return "accepted";
}

bool is(const Launch& launch, Launcher launcher, int rank, std::optional<int> size) {
  return launch.launcher == launcher && launch.rank == rank && launch.size == size;
}

const Settings batch_script{{"SLURM_JOB_ID", "77"}, {"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "16"}};
const Settings srun = batch_script + Settings{{"SLURM_STEP_ID", "2"},
                                              {"SLURM_PROCID", "5"},
                                              {"SLURM_LOCALID", "1"},
                                              {"SLURM_STEP_NUM_TASKS", "8"},
                                              {"SLURM_STEP_NODELIST", "gpu[07-08]"}};
const Settings mpirun{{"OMPI_COMM_WORLD_RANK", "3"},
                      {"OMPI_COMM_WORLD_SIZE", "4"},
                      {"OMPI_COMM_WORLD_LOCAL_RANK", "1"}};
const Settings by_hand{
    {"RANK", "1"}, {"WORLD_SIZE", "2"}, {"MASTER_ADDR", "head"}, {"MASTER_PORT", "29500"}};
const Settings torchrun =
    by_hand + Settings{{"TORCHELASTIC_RUN_ID", "a"}, {"TORCHELASTIC_USE_AGENT_STORE", "True"}};

TEST_CASE("the innermost launcher counts") {
  CHECK(is(launch_with(srun), Launcher::srun, 5, 8));
  CHECK(is(launch_with(srun + mpirun), Launcher::mpirun, 3, 4));
  CHECK(is(launch_with(srun + mpirun + torchrun), Launcher::torchrun, 1, 2));
  CHECK(launch_with(torchrun).store_is_served);
  CHECK_FALSE(launch_with(by_hand).store_is_served);
  CHECK(launch_with(mpirun).local_rank == 1);
}

TEST_CASE("PMI's variables mean mpirun, unless srun set them") {
  const Settings pmi{{"PMI_RANK", "2"}, {"PMI_SIZE", "3"}};
  CHECK(is(launch_with(pmi), Launcher::mpirun, 2, 3));
  CHECK(is(launch_with(srun + pmi), Launcher::srun, 5, 8));
  CHECK(is(launch_with(srun + pmi + Settings{{"MPI_LOCALRANKID", "0"}}), Launcher::mpirun, 2, 3));
}

TEST_CASE("the other launchers of MPI jobs are known, even if they tell no size") {
  const Settings mvapich{{"MV2_COMM_WORLD_RANK", "2"}, {"MV2_COMM_WORLD_SIZE", "3"}};
  CHECK(is(launch_with(mvapich), Launcher::other, 2, 3));
  CHECK(is(launch_with(srun + mvapich), Launcher::other, 2, 3));
  for (const char* name : {"PALS_RANKID", "ALPS_APP_PE", "PMI_ID", "PMIX_RANK"}) {
    const Settings own{{name, "5"}};
    CHECK(is(launch_with(own), Launcher::other, 5, std::nullopt));
    CHECK(is(launch_with(srun + own), Launcher::srun, 5, 8));
    CHECK(objection(own + by_hand).starts_with("WORLD_SIZE is 2, but mpirun started at least 6"));
    CHECK(is(launch_with(Settings{{name, "1"}} + by_hand), Launcher::torchrun, 1, 2));
  }
  const auto pmix = [](const char* job) {
    return launch_with(srun + Settings{{"PMIX_RANK", "5"}, {"PMIX_NAMESPACE", job}}).launcher;
  };
  CHECK(pmix("slurm.pmix.77.2") == Launcher::srun);
  CHECK(pmix("prterun-n1-9@1") == Launcher::other);
}

TEST_CASE("with a host file, the first task of the first host says where rank 0 is") {
  const auto serves = [](const char* node, const char* local, const Settings& more = {}) {
    const Settings task{{"SLURM_HOSTFILE", "f"}, {"SLURM_NODEID", node}, {"SLURM_LOCALID", local}};
    return launch_with(srun + task + more).serves_directory;
  };
  CHECK(serves("0", "0") == true);
  CHECK(serves("0", "1") == false);
  CHECK(serves("1", "0") == false);
  CHECK_FALSE(serves("0", "0", {{"MASTER_ADDR", "head"}}).has_value());
  CHECK_FALSE(launch_with(srun).serves_directory.has_value());
}

TEST_CASE("a process outside any step is one rank") {
  CHECK(is(launch_with({}), Launcher::none, 0, 1));
  CHECK(is(launch_with(batch_script), Launcher::none, 0, 1));
  for (const char* shell : {"4294967290", "-6"}) {
    CHECK(is(launch_with(batch_script + Settings{{"SLURM_STEP_ID", shell}}), Launcher::none, 0, 1));
  }
  CHECK_FALSE(launch_with({{"MASTER_ADDR", "elsewhere"}}).address);
}

TEST_CASE("srun's address is its first host, and its port is the step's own") {
  const auto address = [](const char* hosts) {
    return launch_with(srun + Settings{{"SLURM_STEP_NODELIST", hosts}}).address.value_or("none");
  };
  CHECK(address("gpu[07-09,12],cpu3") == "gpu07");
  CHECK(address("a-1,b[2-3]") == "a-1");
  CHECK(address("r[2,4]n[010-011].x") == "r2n010.x");
  CHECK(address("only") == "none");

  const auto port = launch_with(srun).port;
  CHECK(port >= 1024);
  CHECK(port < 32768);
  CHECK(launch_with(srun + Settings{{"SLURM_PROCID", "0"}}).port == port);
  CHECK(launch_with(srun + Settings{{"SLURM_STEP_ID", "3"}}).port != port);
  CHECK(launch_with(srun + Settings{{"SLURM_JOB_ID", "78"}}).port != port);
  CHECK(launch_with(srun + Settings{{"MASTER_PORT", "4000"}}).port == 4000);
  CHECK(launch_with(srun + Settings{{"MASTER_ADDR", "head"}}).address == "head");
  const Settings one_host{{"SLURM_STEP_NODELIST", "head"}, {"MASTER_ADDR", "head"}};
  CHECK_FALSE(launch_with(srun + one_host).address);
}

TEST_CASE("variables that a wrapper copied from the launcher leave the launcher in charge") {
  const Settings copied{{"RANK", "3"}, {"WORLD_SIZE", "4"}};
  CHECK(is(launch_with(mpirun + copied), Launcher::mpirun, 3, 4));
}

TEST_CASE("variables that make no sense are named") {
  CHECK(objection(by_hand + Settings{{"RANK", "2"}}) ==
        "RANK=2 is not valid. Use a number from 0 to 1.");
  CHECK(objection(by_hand + Settings{{"MASTER_PORT", "http"}}).starts_with("MASTER_PORT=http"));
  CHECK(objection({{"RANK", "0"}, {"WORLD_SIZE", "2"}}).find("MASTER_ADDR is not") !=
        std::string::npos);
  CHECK(objection({{"WORLD_SIZE", "2"}}).starts_with("WORLD_SIZE is set, but RANK is not"));
  CHECK(objection(mpirun + by_hand).starts_with("WORLD_SIZE is 2, but mpirun started 4 ranks"));
  CHECK(objection({{"OMPI_COMM_WORLD_RANK", "0"}}).ends_with("not OMPI_COMM_WORLD_SIZE."));
  CHECK(objection(srun + Settings{{"SLURM_STEP_NODELIST", "n[1"}}).ends_with("list of hosts."));
}

}  // namespace
}  // namespace brigade
