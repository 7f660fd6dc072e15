// brigade links CUDA's runtime statically, where no preloaded library can replace it. So each of
// its programs is linked a second time, on the simulation, and that twin lies beside this library.
// A program that has a twin becomes it, before its own code runs.
#include <dlfcn.h>
#include <unistd.h>

#include <filesystem>

#include "simulation/settings.h"

namespace brigade::simulation {
namespace {

[[gnu::constructor]] void become_twin(int /*count*/, char** arguments) {
  Dl_info library{};
  if (!variable("SIMULATED_GPUS") || dladdr(reinterpret_cast<void*>(become_twin), &library) == 0) {
    return;
  }
  std::error_code error;
  const auto program = std::filesystem::read_symlink("/proc/self/exe", error);
  const auto twin =
      std::filesystem::path(library.dli_fname).parent_path() / "twins" / program.filename();
  if (std::filesystem::is_regular_file(twin, error) && !equivalent(twin, program, error)) {
    execv(twin.c_str(), arguments);
  }
}

}  // namespace
}  // namespace brigade::simulation
