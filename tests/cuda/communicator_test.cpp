// What a communicator's collectives do only on GPUs.
#include <latch>

#include "cuda/support.h"

namespace brigade::test {
namespace {

Buffer on_gpu(Rank& rank, const Values& values) {
  return {rank.gradient(values).data, values.size(), DType::fp32, rank.device->id()};
}

// The second would overwrite the bucket that the first has yet to be copied out of.
TEST_CASE("a collective is only queued, and the next may be on another stream") {
  const int before = simulation::live_objects();
  run_everywhere(2, [](Rank& rank) {
    const Communicator world = rank.communicator();
    const Buffer first = on_gpu(rank, Values(9, 1));
    const Buffer second = on_gpu(rank, Values(9, 5));
    const auto other = rank.device->make_stream();
    world.allreduce(first, Reduce::sum, rank.stream());
    world.barrier();
    const simulation::Counts steady = simulation::counts(rank.id());
    for (int step = 0; step < 10; ++step) {
      const auto busy = simulation::occupy(static_cast<cudaStream_t>(rank.stream()));
      world.allreduce(first, Reduce::sum, rank.stream());
      world.allreduce(second, Reduce::sum, other.get());
    }
    rank.expect(simulation::counts(rank.id()).waits == steady.waits, "no wait for the GPU");
    rank.expect(simulation::counts(rank.id()).allocations == steady.allocations, "no allocation");
    world.barrier();  // all that orders the read of `second`
    rank.expect(rank.read(second.data, 9), Values(9, 5 << 10));
    rank.expect(rank.read(first.data, 9), Values(9, 1 << 11));
  });
  CHECK(all_freed(before));
}

TEST_CASE("a collective on a GPU is refused while a round may have buckets there") {
  run_everywhere(2, [](Rank& rank) {
    const Communicator world = rank.communicator();
    Reducer reducer(world, rank.specs({4}));
    const Buffer data = on_gpu(rank, {1});
    const auto sum = [&] { world.allreduce(data, Reduce::sum, rank.stream()); };
    reducer.accumulate(0, rank.gradient(Values(4, 1)));
    sum();
    reducer.ready(0, rank.gradient(Values(4, 1)));
    rank.expect_error<UsageError>(sum, {"could deadlock", "after finish()"});
    reducer.finish(rank.stream());
    sum();
    reducer.ready(0, rank.gradient(Values(4, 1)));
    reducer.abandon();
    sum();
    rank.expect(rank.read(data.data, 1), {8});
  });
}

TEST_CASE("a collective refuses memory that is not on the GPU that it is said to be on") {
  run_everywhere(2, [](Rank& rank) {
    const Communicator world = rank.communicator();
    float value = 0;
    const Buffer data = on_gpu(rank, {1});
    if (rank.id() == 1) {
      rank.expect_error<UsageError>(
          [&] {
            world.allreduce({&value, 1, rank.device->id()});
          },
          {"1 x fp32 on cuda:1, but that memory is on cpu"});
      rank.expect_error<UsageError>(
          [&] {
            world.allreduce({&value, 1, DeviceId::cuda(5)});
          },
          {"on cuda:5, but this rank's GPU is cuda:1"});
    }
    world.allreduce(data, Reduce::sum, rank.stream());
    rank.expect(rank.read(data.data, 1), {2});
  });
}

TEST_CASE("a rank that never comes to a collective on a GPU is named") {
  std::latch over(3);
  run(
      platforms().back(), 3,
      [&](Rank& rank) {
        const Communicator world = rank.communicator();
        const Buffer data = on_gpu(rank, {1, 2});
        const auto call = [&] { world.allreduce(data, Reduce::max, rank.stream()); };
        call();
        if (rank.id() != 1) {
          rank.expect_error<Error>(call, {"(2 x fp32, max", "rank 1 did not arrive within 2 s"});
          rank.expect_error<Error>([&] { world.barrier(); }, {"rank 1 did not arrive"});
        }
        over.arrive_and_wait();
      },
      std::chrono::seconds(2));
}

}  // namespace
}  // namespace brigade::test
