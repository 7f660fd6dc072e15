// brigade-bench: its command line and its table.
#include <mpi.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <cstdio>
#include <cstdlib>

#include "core/text.h"
#include "cuda/gpu.h"
#include "device/host.h"
#include "kernels/cpu/kernels.h"
#include "model/command.h"
#include "sweep.h"

namespace brigade::bench {
namespace {

struct Arguments {
  std::vector<std::string> sizes{"4KiB", "64KiB", "1MiB", "4MiB", "25MiB", "100MiB"};
  std::string device = "cpu";
  SweepOptions sweep;
  ModelArguments replay{.model = {}, .progress = true};
};

DType type_named(const std::string& name) {
  for (const DType type : {DType::fp64, DType::fp16, DType::bf16}) {
    if (name == name_of(type)) return type;
  }
  return DType::fp32;
}

void declare_model(CLI::App& app, ModelArguments& replay) {
  auto* model =
      app.add_option("--model", replay.model,
                     "Replay a model's backward: resnet50, bert-base, gpt2 or a CSV file");
  model->excludes("--tensors", "--statistics");
  app.add_option("--backward-ms", replay.backward_ms, "How long that takes")->needs(model);
  app.add_option_function<std::string>(
         "--wire-dtype", [&](const std::string& name) { replay.wire = type_named(name); },
         "The type that its gradients travel in")
      ->transform(CLI::IsMember({"fp16", "bf16"}, CLI::ignore_case))
      ->needs(model);
  app.add_flag("--idle", replay.idle, "Sleep through backward, not spin")->needs(model);
  app.add_flag("--json", replay.json, "Print JSON in place of the table")->needs(model);
  app.add_flag("!--no-progress", replay.progress, "Draw no progress bar")->needs(model);
}

void declare(CLI::App& app, Arguments& arguments) {
  app.footer(
      "Example:\n  mpirun -np 2 brigade-bench --bucket-mb 1,25,100 --dtype bf16\n"
      "  mpirun -np 2 brigade-bench --model resnet50 --bucket-mb 1,5,25,100");
  app.add_option("--bucket-mb", arguments.sizes, "Bucket sizes, in MiB unless a unit is given")
      ->delimiter(',')
      ->capture_default_str();
  const auto set_type = [&](const std::string& name) {
    arguments.replay.type = arguments.sweep.type = type_named(name);
  };
  app.add_option_function<std::string>("--dtype", set_type, "The gradients' type")
      ->transform(CLI::IsMember({"fp32", "fp64", "fp16", "bf16"}, CLI::ignore_case))
      ->default_str("fp32");
  app.add_option("--device", arguments.device, "Where the gradients are")
      ->transform(CLI::IsMember({"cpu", "cuda"}, CLI::ignore_case))
      ->capture_default_str();
  app.add_option("--tensors", arguments.sweep.tensors, "Tensors in each bucket")
      ->check(CLI::Range(1, 1000000))
      ->capture_default_str();
  app.add_flag("--statistics", arguments.sweep.extras.statistics,
               "Also time brigade with statistics");
  app.add_option("--rounds", arguments.sweep.rounds, "Timed passes for each size")
      ->check(CLI::Range(1, 100000))
      ->capture_default_str();
  app.add_option_function<std::string>(
         "--transport",
         [](const std::string& name) { setenv("BRIGADE_TRANSPORT", name.c_str(), 1); },
         "In place of BRIGADE_TRANSPORT")
      ->transform(CLI::IsMember({"auto", "shm", "mpi", "hierarchical"}, CLI::ignore_case));
  declare_model(app, arguments.replay);
}

struct Neighbours {
  int rank = 0;
  int ranks = 0;
};

// The ranks on this host.
Neighbours neighbours() {
  MPI_Comm host{};
  MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
  Neighbours result;
  MPI_Comm_rank(host, &result.rank);
  MPI_Comm_size(host, &result.ranks);
  MPI_Comm_free(&host);
  return result;
}

// The gradients and up to four contenders' buckets, for every rank on this host.
void require_memory(const Workload::Shape& shape) {
  const int ranks = neighbours().ranks;
  const std::size_t needed = (5 * shape.bytes() + 4 * shape.bucket_bytes()) * ranks;
  const auto present = static_cast<std::size_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  if (needed <= present) return;
  throw UsageError(cat("buckets of ", describe_bytes(shape.bucket_bytes()), " need ",
                       describe_bytes(needed), " for ", ranks, " ranks, and this host has ",
                       describe_bytes(present), ". Choose smaller buckets or fewer ranks."));
}

// With a description.
std::pair<std::unique_ptr<Device>, std::string> open_device(const std::string& kind) {
  if (kind == "cpu") {
    return {std::make_unique<HostDevice>(WaitPolicy{}), cat(cpu::instruction_set(), " kernels")};
  }
#ifdef BRIGADE_HAS_CUDA
  auto gpu = open_gpu(neighbours().rank);
  return {std::move(gpu), gpu_name()};
#else
  throw UsageError("brigade was built without CUDA. Put nvcc on PATH, and build it again.");
#endif
}

void print_heading(const std::vector<Timing>& timings) {
  std::printf("%10s", "bucket");
  for (const Timing& timing : timings) {
    std::printf(" | %13s %7s %7s", (timing.name + " us").c_str(), "spread", "GB/s");
  }
  std::printf(" | %9s %9s\n", "x memcpy", "speed-up");
}

void print_row(std::size_t bytes, const std::vector<Timing>& timings) {
  std::printf("%10s", describe_bytes(bytes).c_str());
  for (const auto& [name, low, median, high] : timings) {
    std::printf(" | %13.1f %6.0f%% %7.2f", median * 1e6, 100 * (high - low) / median,
                static_cast<double>(bytes) / median / 1e9);
  }
  std::printf(" | %9.2f %9.2f\n", timings[0].median / timings[2].median,
              timings[1].median / timings[0].median);
  std::fflush(stdout);
}

void sweep(const Arguments& arguments) {
  std::vector<Workload::Shape> shapes;
  for (const std::string& size : arguments.sizes) {
    require_memory(shapes.emplace_back(shape_for(parse_size(size), arguments.sweep)));
  }
  const Communicator communicator = mpi_communicator(MPI_COMM_WORLD);
  if (communicator.size() < 2 && arguments.device == "cpu") {
    throw UsageError("there is only one rank. Launch it as: mpirun -np 2 brigade-bench");
  }

  const auto [device, description] = open_device(arguments.device);
  for (const Workload::Shape& shape : shapes) {
    const auto timings = measure(communicator, *device, shape, arguments.sweep);
    if (communicator.rank() != 0) continue;
    if (&shape == &shapes.front()) {
      std::printf("%d ranks, %s, %s. Medians of %d rounds; every result verified.\n\n",
                  communicator.size(), name_of(shape.type), description.c_str(),
                  arguments.sweep.rounds);
      print_heading(timings);
    }
    print_row(shape.bucket_bytes(), timings);
  }
}

// A replay has defaults of its own for the options that it shares with the sweep.
void replay(const CLI::App& app, Arguments arguments) {
  if (app.count("--bucket-mb") > 0) arguments.replay.sizes = arguments.sizes;
  if (app.count("--rounds") > 0) arguments.replay.rounds = arguments.sweep.rounds;
  const auto [device, description] = open_device(arguments.device);
  replay_model(arguments.replay, *device, description);
}

int run(int argc, char** argv, int rank) {
  CLI::App app("Times the averaging of one bucket: brigade, MPI's or NCCL's pipeline, and a copy.",
               "brigade-bench");
  Arguments arguments;
  declare(app, arguments);
  try {
    app.parse(argc, argv);
    app.count("--model") > 0 ? replay(app, arguments) : sweep(arguments);
    return 0;
  } catch (const CLI::ParseError& error) {
    const int status = rank == 0 ? app.exit(error) : error.get_exit_code();
    return status == 0 ? 0 : 2;
  } catch (const UsageError& error) {
    if (rank == 0) std::fprintf(stderr, "brigade-bench: %s\n", error.what());
    return 2;
  }
}

}  // namespace
}  // namespace brigade::bench

int main(int argc, char** argv) {
  int threads = 0;
  // A single thread calls MPI at any time, and this level does not slow the peer down.
  MPI_Init_thread(&argc, &argv, MPI_THREAD_SERIALIZED, &threads);
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  try {
    const int status = brigade::bench::run(argc, argv, rank);
    MPI_Finalize();
    return status;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "brigade-bench: %s\n", error.what());
    return MPI_Abort(MPI_COMM_WORLD, 1);
  }
}
