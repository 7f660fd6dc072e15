#include "command.h"

#include <mpi.h>
#include <sched.h>

#include <algorithm>
#include <cstdio>
#include <fstream>
#include <limits>

#include "../sweep.h"
#include "core/text.h"
#include "report.h"
#include "sheet.h"

namespace brigade::bench {
namespace {

void broadcast(std::string& text, int root) {
  auto size = static_cast<int>(text.size());
  MPI_Bcast(&size, 1, MPI_INT, root, MPI_COMM_WORLD);
  text.resize(size);
  MPI_Bcast(text.data(), size, MPI_CHAR, root, MPI_COMM_WORLD);
}

// If `check` refuses on any rank, all throw the first one's error.
void together(const Communicator& world, const std::function<void()>& check) {
  std::string refusal;
  try {
    check();
  } catch (const UsageError& error) {
    refusal = error.what();
  }
  int first = refusal.empty() ? world.size() : world.rank();
  MPI_Allreduce(MPI_IN_PLACE, &first, 1, MPI_INT, MPI_MIN, MPI_COMM_WORLD);
  if (first == world.size()) return;
  broadcast(refusal, first);
  throw UsageError(refusal);
}

struct Host {
  int ranks = 0;
  int cores = 0;  // that those may run on
};

Host this_host() {
  MPI_Comm neighbours{};
  MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &neighbours);
  cpu_set_t mask{};
  sched_getaffinity(0, sizeof mask, &mask);
  MPI_Allreduce(MPI_IN_PLACE, &mask, sizeof mask, MPI_BYTE, MPI_BOR, neighbours);
  Host host{0, CPU_COUNT(&mask)};
  MPI_Comm_size(neighbours, &host.ranks);
  MPI_Comm_free(&neighbours);
  return host;
}

// What the kernel can hand out, or a container's limit if that is less.
std::size_t free_memory() {
  std::size_t bytes = std::numeric_limits<std::size_t>::max();
  std::ifstream table("/proc/meminfo");
  for (std::string word; table >> word;) {
    if (std::size_t kib = 0; word == "MemAvailable:" && table >> kib) bytes = kib << 10;
  }
  std::size_t limit = 0;
  return std::ifstream("/sys/fs/cgroup/memory.max") >> limit ? std::min(bytes, limit) : bytes;
}

void require_memory(std::size_t bytes, const Host& host, Device& device) {
  const char* cure = ". Sweep fewer sizes at a time, or use fewer ranks on a host.";
  if (device.id().kind != DeviceId::Kind::host) {
    try {
      device.allocate(bytes);
    } catch (const Error& error) {
      throw UsageError(cat("this sweep needs ", describe_bytes(bytes), " on each GPU (",
                           error.what(), ")", cure));
    }
  } else if (const std::size_t free = free_memory(); bytes > free / host.ranks) {
    throw UsageError(cat("this sweep needs ", describe_bytes(bytes), " for each of ", host.ranks,
                         " ranks, and their host has ", describe_bytes(free), " free", cure));
  }
}

void draw_progress(int done, int total) {
  constexpr int width = 40;
  const std::string bar(width * done / total, '#');
  std::fprintf(stderr, "\r[%-*s] %d/%d", width, bar.c_str(), done, total);
  if (done == total) std::fprintf(stderr, "\r%*s\r", width + 20, "");
}

}  // namespace

void replay_model(const ModelArguments& arguments, Device& device, const std::string& description) {
  const Communicator world = mpi_communicator(MPI_COMM_WORLD);
  const bool first = world.rank() == 0;
  ReplayOptions options{{}, arguments.wire, arguments.rounds, false, [](int, int) {}};
  for (const std::string& size : arguments.sizes) {
    if (lower_case(size) != "auto") options.sizes.push_back(parse_size(size));
  }

  // Only rank 0's host need have the file.
  std::string text;
  together(world, [&] { text = first ? profile_text(arguments.model) : ""; });
  broadcast(text, 0);
  Profile profile = parse_profile(text, arguments.model, arguments.backward_ms);
  for (TensorSpec& tensor : profile.tensors) {
    tensor.type = arguments.type.value_or(tensor.type);
    tensor.device = device.id();
  }
  const bool on_host = device.id().kind == DeviceId::Kind::host;
  if (world.size() < 2 && on_host) {
    throw UsageError(
        cat("there is only one rank. Launch it as: mpirun -np 2 brigade-bench --model ",
            arguments.model));
  }

  const Host host = this_host();
  together(world, [&] { require_memory(replay_bytes(profile, options), host, device); });
  options.busy = on_host && host.ranks <= host.cores && !arguments.idle;
  if (first && arguments.progress) options.progress = draw_progress;
  const Report report{arguments.model, description, world.size(),
                      profile,         options,     replay(world, device, profile, options)};
  if (first) std::fputs((arguments.json ? as_json(report) : as_table(report)).c_str(), stdout);
}

}  // namespace brigade::bench
