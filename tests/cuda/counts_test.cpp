// What a step asks of the host and the GPU. docs/reference/gpu.md compares it with stock DDP.
#include <barrier>

#include "bucket/saved_plan.h"
#include "cuda/support.h"

namespace brigade::test {
namespace {

TEST_CASE("a steady step launches four kernels a bucket, and the hosts meet once") {
  constexpr int ranks = 8;
  constexpr int buckets = 3;
  constexpr std::size_t tensors = 60;
  const bool monitored = GENERATE(false, true);
  std::barrier together(ranks);
  run_everywhere(ranks, [&](Rank& rank) {
    auto reducer = make_gpu_reducer(rank, std::vector<std::size_t>(tensors, 5),
                                    {.bucket_tensors = tensors / buckets});
    void* data = rank.gradient(Values(5, rank.id())).data;
    const auto step = [&] {
      Round round(reducer, {.eps = monitored ? std::optional(0.0) : std::nullopt});
      for (auto t = tensors; t-- > 0;) round.ready(t, {data, 5, DType::fp32, rank.stream()});
      round.finish(own_stream(rank));
    };
    step();
    step();
    rank.device->record(rank.stream())->synchronize();
    together.arrive_and_wait();
    {
      const simulation::Frozen frozen;  // a step that polled for the GPU would now never end
      const OpTracker& on_host = reducer.channel()->host().ops();
      const std::uint64_t meetings = on_host.queued();
      const simulation::Counts first = simulation::counts(rank.id());
      step();
      const simulation::Counts last = simulation::counts(rank.id());
      rank.expect(last.launches - first.launches == 4 * buckets, "four launches a bucket");
      rank.expect(last.casts - first.casts == 2 * buckets, "two passes over the gradients");
      rank.expect(last.collectives - first.collectives == buckets, "one collective a bucket");
      rank.expect(last.waits == first.waits, "no wait");
      rank.expect(last.allocations == first.allocations, "no allocation");
      rank.expect(last.threads == first.threads, "no new thread");
      rank.expect(last.blocking_streams == 0, "no stream that waits for the default one");
      rank.expect(on_host.queued() - meetings == 1, "one meeting of the hosts");
      together.arrive_and_wait();
    }
    rank.expect(rank.read(reducer.slot(17).address(), 5), Values(5, 3.5));
  });
}

// Stock DDP holds two copies: its buckets, and the gradients.
TEST_CASE("a new plan holds no more than two copies of the gradients") {
  constexpr std::size_t count = 1 << 16;
  constexpr std::size_t copy = 4 * count * sizeof(float);
  const bool kept = GENERATE(false, true);  // the gradients stay, and the results are copied back
  run_everywhere(2, [&](Rank& rank) {
    Reducer reducer(rank.communicator(), rank.specs({count, count, count, count}),
                    {.bucket_tensors = 3});
    const std::size_t idle = simulation::counts(rank.id()).bytes - copy;  // without the buckets
    const auto first_plan = encode_plan(reducer.plan());
    std::vector<std::shared_ptr<std::byte>> gradients(4);
    simulation::reset_peak(rank.id());
    for (int step = 0; step < 3; ++step) {
      for (std::size_t t = 0; t < 4; ++t) {
        if (!gradients[t]) gradients[t] = rank.device->allocate(count * sizeof(float));
        Gradient gradient{gradients[t].get(), count, DType::fp32, rank.stream()};
        gradient.copy_back = kept;
        if (!kept) gradient.release = [&, t] { gradients[t].reset(); };
        reducer.ready(t, gradient);
      }
      reducer.finish(rank.stream());
    }
    rank.expect(encode_plan(reducer.plan()) != first_plan, "a new plan");
    const std::size_t peak = simulation::counts(rank.id()).peak_bytes - idle;
    rank.expect(peak <= 2 * copy, cat("two copies, not ", 1.0 * peak / copy));
  });
}

}  // namespace
}  // namespace brigade::test
