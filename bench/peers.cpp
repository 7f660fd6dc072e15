// The sweep for peers.py, which brings the peers that only Python can reach.
#include <mpi.h>

#include <cstdio>

#include "device/host.h"
#include "sweep.h"

using Call = void (*)(void* data, std::size_t count);
using Report = void (*)(const char* name, double low, double median, double high);

// Returns the rank.
extern "C" BRIGADE_API int start_mpi() {
  int threads = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &threads);
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  return rank;
}

extern "C" BRIGADE_API void end_mpi() { MPI_Finalize(); }

// Times one bucket size, and reports each contender. `names` ends with a null.
extern "C" BRIGADE_API void sweep(const char* size, bool bf16, std::size_t tensors, bool statistics,
                                  const char* const* names, const Call* calls, Report report) {
  using namespace brigade;
  bench::SweepOptions options{.type = bf16 ? DType::bf16 : DType::fp32, .tensors = tensors};
  options.extras.statistics = statistics;
  for (; *names != nullptr; ++names, ++calls) {
    options.extras.peers.push_back(
        {*names, [call = *calls](void* data, std::size_t count, DType) { call(data, count); }});
  }
  try {
    HostDevice device(WaitPolicy{});
    const auto shape = bench::shape_for(bench::parse_size(size), options);
    for (const auto& [name, low, median, high] :
         bench::measure(mpi_communicator(MPI_COMM_WORLD), device, shape, options)) {
      report(name.c_str(), low, median, high);
    }
  } catch (const std::exception& error) {
    std::fprintf(stderr, "peers.py: %s\n", error.what());
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
}
