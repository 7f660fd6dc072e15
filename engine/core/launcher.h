// What started this process, read from the variables that launchers set.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "core/environment.h"

namespace brigade {

enum class Launcher : std::uint8_t {
  none,
  torchrun,  // or anything else that sets RANK and WORLD_SIZE
  mpirun,
  srun,
  other,  // of MPI jobs: MVAPICH's, Cray's, or any that speaks PMIx
};

struct Launch {
  Launcher launcher = Launcher::none;
  int rank = 0;
  std::optional<int> size = 1;  // absent if only MPI can tell
  std::optional<int> local_rank{};

  // Where rank 0 serves the store. Rank 0 chooses an address or port that is absent.
  std::optional<std::string> address{};
  std::optional<int> port{};
  // If it is not known which host has rank 0, the store at `address` is a directory, in which rank
  // 0 publishes the real store's address. Only then does this field have a value, which says
  // whether this rank serves the directory.
  std::optional<bool> serves_directory{};
  // torchrun serves the store itself.
  bool store_is_served = false;
  // Tells this job's keys from those of another that was given the same port.
  std::string job{};
};

using Variables = std::function<std::optional<std::string>(const char*)>;

// Launchers nest, and the innermost counts. Variables that make no sense are a UsageError.
Launch detect_launch(const Variables& variables = environment_variable);

}  // namespace brigade
