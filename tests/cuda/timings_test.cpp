// Steps are timed by a GPU's own clock, and the host never waits for that.
#include "monitor/timings.h"

#include "cuda/support.h"

namespace brigade::test {
namespace {

using namespace std::chrono_literals;

TEST_CASE("a GPU's laps are taken when all ranks have them, and show a GPU that is slow") {
  run_everywhere(2, [](Rank& rank) {
    auto reducer = make_gpu_reducer(rank, {4});
    Device& gpu = reducer.slot(0).bucket->device();
    monitor::Timings timings(reducer.channel());
    const auto exchange = [&] {
      std::vector<std::uint8_t> bytes(2 * monitor::Timings::bytes_per_rank);
      timings.write(bytes);
      reducer.channel()->allreduce_or<std::uint8_t>(bytes);
      timings.read(bytes);
    };
    const auto drain = [&] { gpu.record(rank.stream())->synchronize(); };
    timings.laps.close(gpu, rank.stream());
    timings.laps.open(gpu, rank.stream());
    drain();
    exchange();  // of the first lap, which had no start

    // The host is done at once, while rank 1's GPU is still in backward.
    auto busy =
        rank.id() == 1 ? simulation::occupy(static_cast<cudaStream_t>(rank.stream())) : nullptr;
    timings.laps.flush(gpu, rank.stream());
    timings.laps.close(gpu, rank.stream());
    if (rank.id() == 0) drain();
    const int waits = simulation::counts(rank.id()).waits;
    exchange();
    rank.expect(!timings.recent() && simulation::counts(rank.id()).waits == waits,
                "no lap, and no wait");

    std::this_thread::sleep_for(300ms);
    busy.reset();
    drain();
    exchange();
    rank.expect(timings.steps() == 1 && timings.totals()[1].backward > 0.29, "the GPU's own time");
    rank.expect(timings.totals()[0].backward < timings.totals()[1].backward, "each rank's own");
  });
}

}  // namespace
}  // namespace brigade::test
