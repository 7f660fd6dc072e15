// What the host's transports promise beyond the reducer's own behaviour.
#include <cstring>
#include <latch>
#include <numeric>
#include <thread>

#include "device/host.h"
#include "support/rig.h"
#include "transport/channel.h"
#include "transport/shm/collectives.h"
#include "transport/shm/node.h"

namespace brigade::test {
namespace {

using Integers = std::vector<std::int32_t>;

Integers ramp(std::size_t count, int start, int slope = 1) {
  Integers numbers(count);
  for (std::size_t i = 0; i < count; ++i) numbers[i] = start + slope * static_cast<int>(i);
  return numbers;
}

// Here all ranks see the control blocks at the same addresses, so ThreadSanitizer can follow the
// protocol.
void run_on_common_memory(int ranks, const std::function<void(Rank&, shm::Pipeline&)>& body) {
  constexpr std::size_t stage_bytes = 512;
  const std::size_t bytes = shm::Pipeline::control_bytes(stage_bytes);
  std::vector<std::shared_ptr<shm::Helper>> helpers;
  shm::Views controls;
  shm::Views doorbells;
  for (int rank = 0; rank < ranks; ++rank) {
    controls.push_back(shm::map_segment(shm::create_segment(bytes), bytes));
    doorbells.push_back(helpers.emplace_back(shm::Helper::of(rank))->view);
  }
  run(shm_platform(), ranks, [&](Rank& rank) {
    shm::Pipeline pipeline(rank.group->members, 1, controls, doorbells, stage_bytes);
    body(rank, pipeline);
  });
}

TEST_CASE("the shm collectives are right when many are in flight") {
  const int n = GENERATE(1, 2, 3, 4, 8);
  const std::size_t count = GENERATE(0, 1, 129, 3001);
  run_on_common_memory(n, [&](Rank& rank, shm::Pipeline& pipeline) {
    const int me = rank.id();
    Integers summed = ramp(count, me);
    Integers sent = ramp(count, me * 7);
    Integers own = ramp(count, me * 3);
    Integers scattered(count);
    std::vector<Integers> gathered(n, Integers(count));
    std::vector<Integers> parts(n);
    std::vector<void*> outputs(n);
    std::vector<const void*> inputs(n);
    for (int r = 0; r < n; ++r) {
      outputs[r] = gathered[r].data();
      inputs[r] = (parts[r] = ramp(count, r * 100 + me)).data();
    }

    const auto sum = reduce_kernel(Buffer::Type::int32, Operator::sum);
    std::vector<std::shared_ptr<shm::Task>> tasks;
    for (const Arrays& arrays :
         {Arrays::allreduce(summed.data(), count, sum),
          Arrays::broadcast(sent.data(), count * 4, n - 1), Arrays{},
          Arrays{Pattern::all_gather, count * 4, {own.data()}, outputs},
          Arrays{Pattern::reduce_scatter, count, inputs, {scattered.data()}, 0, sum}}) {
      tasks.push_back(shm::make_task(pipeline, {OpKind::barrier, arrays.count}, arrays));
    }
    for (const auto& task : tasks) {
      pipeline.submit(task, me % 2 == 0 ? shm::Driver::caller : shm::Driver::helper);
    }
    tasks.back()->synchronize();

    const int rank_sum = n * (n - 1) / 2;
    rank.expect(summed == ramp(count, rank_sum, n), "the allreduce");
    rank.expect(sent == ramp(count, (n - 1) * 7), "the broadcast");
    rank.expect(scattered == ramp(count, me * 100 * n + rank_sum, n), "the reduce-scatter");
    for (int r = 0; r < n; ++r) rank.expect(gathered[r] == ramp(count, r * 3), "the allgather");
  });
}

TEST_CASE("more tasks than the header ring holds wait their turn") {
  std::latch queued(1);
  run_on_common_memory(2, [&](Rank& rank, shm::Pipeline& pipeline) {
    if (rank.id() == 1) queued.wait();
    std::shared_ptr<shm::Task> last;
    for (int i = 0; i < 1000; ++i)
      pipeline.submit(last = shm::make_task(pipeline, {OpKind::barrier, 0}, {}),
                      shm::Driver::caller);
    if (rank.id() == 0) queued.count_down();
    last->synchronize();
    rank.expect(last->done(), "the last barrier to pass");
  });
}

TEST_CASE("a rank that is blocked elsewhere still does its share") {
  std::latch launched(1);
  std::latch finished(1);
  run(shm_platform(0), 2, [&](Rank& rank) {
    Reducer reducer(rank.communicator(), rank.specs({5000}));
    if (rank.id() == 1) launched.wait();
    reducer.ready(0, rank.gradient(Values(5000, 2 * rank.id())));
    if (rank.id() == 0) {
      launched.count_down();
      finished.wait();
    }
    rank.expect(rank.read(reducer.wait(0), 5000), Values(5000, 1));
    if (rank.id() == 1) finished.count_down();
    reducer.finish();
  });
}

TEST_CASE("ranks in different operations are told both sides at once") {
  run_everywhere(3, [](Rank& rank) {
    Channel channel(rank.group);
    std::vector<std::uint8_t> flags(rank.id() == 2 ? 5 : 4);
    rank.expect_error<MismatchError>([&] { channel.allreduce_or<std::uint8_t>(flags); },
                                     {"agreement #0 (4 bytes)", "rank 2 is in agreement #0 (5"});
  });
}

TEST_CASE("a wait with a deadline of its own does not last until the group's") {
  for (const Platform& platform : platforms()) {
    std::latch over(2);
    run(platform, 2, [&](Rank& rank) {
      Channel channel(rank.group);
      if (rank.id() == 0) {
        std::array<std::uint8_t, 1> flags{};
        const EventPtr event =
            channel.host().run({OpKind::allreduce_or, flags.size()}, Arrays::bitwise_or(flags));
        rank.expect_error<TimeoutError>([&] { event->synchronize(std::chrono::milliseconds(200)); },
                                        {"0.2 s"});
        channel.abort(std::make_exception_ptr(Error("enough")));
      }
      over.arrive_and_wait();
    });
  }
}

TEST_CASE("a tracker numbers the operations, and keeps their headers for the close") {
  run(shm_platform(), 1, [](Rank& rank) {
    rank.group->watch();
    Fault fault;
    OpTracker ops(rank.group->members, "test", HeaderCheck::at_close, fault);
    for (const std::uint64_t number : {0, 1}) {
      rank.expect(ops.queue({OpKind::barrier, 0}).header.sequence == number, "the next number");
    }
    rank.expect(ops.take_unchecked().size() == 2 && ops.take_unchecked().empty(), "two headers");
  });
}

TEST_CASE("a stream of the host stops at the first failure") {
  HostDevice device({});
  const auto stream = device.make_stream();
  std::vector<int> ran;
  device.enqueue(stream.get(), [&] { ran.push_back(0); });
  device.enqueue(stream.get(), [] { throw Error("the cable is cut"); });
  device.enqueue(stream.get(), [&] { ran.push_back(1); });
  CHECK_THROWS_WITH(device.record(stream.get())->synchronize(), "the cable is cut");
  device.halt(device.fault().error());
  CHECK(ran == std::vector{0});
}

TEST_CASE("halting the host's streams returns only when the running work has ended") {
  HostDevice device({});
  std::latch running(1);
  std::atomic<bool> ended{false};
  const auto stream = device.make_stream();
  device.enqueue(stream.get(), [&] {
    running.count_down();
    while (!device.fault().is_set()) std::this_thread::yield();
    std::this_thread::sleep_for(std::chrono::milliseconds(50));  // it is slow to stop
    ended = true;
  });
  running.wait();
  device.halt(std::make_exception_ptr(Error("given up")));
  CHECK(ended);
}

TEST_CASE("a peer that has closed its end is named without waiting for the timeout") {
  run(shm_platform(), 2, [](Rank& rank) {
    Channel channel(rank.group);
    if (rank.id() == 1) return;
    rank.expect_error<PeerError>([&] { channel.all_equal(""); }, {"rank 1 has closed it"});
  });
}

TEST_CASE("a peer that never makes its reducer is named") {
  run(
      shm_platform(), 3,
      [](Rank& rank) {
        if (rank.id() == 1) return;
        rank.expect_error<TimeoutError>([&] { Reducer(rank.communicator(), rank.specs({1})); },
                                        {"rank 1 did not arrive within 1 s"});
      },
      std::chrono::seconds(1));
}

TEST_CASE("the bits depend on neither the bucket size nor the transport") {
  const std::vector<std::size_t> counts{700, 33, 1500};
  const auto part = [&](int r, std::size_t t) {
    return oracle::sample(DType::fp32, counts[t], r * 5 + t);
  };
  const std::int64_t bytes = GENERATE(1, 3000, 1 << 20);
  run_everywhere(3, [&](Rank& rank) {
    Reducer reducer(rank.communicator(), rank.specs(counts), {.bucket_bytes = bytes});
    for (std::size_t t = 0; t < 3; ++t) reducer.ready(t, rank.gradient(part(rank.id(), t)));
    reducer.finish();
    for (std::size_t t = 0; t < 3; ++t) {
      rank.expect(rank.read(reducer.result(t), counts[t]),
                  mean_over(3, [&](int r) { return part(r, t); }));
    }
  });
}

TEST_CASE("any number of threads gives the same bits, in the statistics too") {
  const std::vector<std::size_t> counts{9000, 0, 33, 1, 20011};
  const int ranks = GENERATE(2, 3, 16);
  const auto part = [&](int r, std::size_t t) {
    return oracle::sample(DType::fp32, counts[t], r * 5 + t);
  };
  Platform platform = shm_platform();
  platform.most_ranks = ranks;
  run(platform, ranks, [&](Rank& rank) {
    std::vector<GradientStatistics> first(counts.size());
    // In the last, the ranks differ in their threads.
    for (const int threads : {0, 3, rank.id() % 4}) {
      rank.group->environment.threads = threads;
      Reducer reducer(rank.communicator(), rank.specs(counts), {.statistics_eps = 1e-8});
      for (std::size_t t = 0; t < counts.size(); ++t) {
        reducer.ready(t, rank.gradient(part(rank.id(), t)));
      }
      reducer.finish();
      for (std::size_t t = 0; t < counts.size(); ++t) {
        const GradientStatistics figures = reducer.statistics(t);
        if (first[t].local.count == 0) first[t] = figures;
        rank.expect(figures.local.count == counts[t] && figures.reduced.count == counts[t] &&
                        std::memcmp(&figures, &first[t], sizeof figures) == 0,
                    cat("the statistics of t", t, " with ", threads, " threads"));
        if (rank.id() % 5 != 0) continue;  // the oracle is slow
        rank.expect(rank.read(reducer.result(t), counts[t]),
                    mean_over(ranks, [&](int r) { return part(r, t); }));
      }
    }
  });
}

TEST_CASE("a transport that cannot work, or that ranks disagree on, is an error") {
  run(shm_platform(), 2, [](Rank& rank) {
    rank.group->environment.transport = TransportChoice::mpi;
    rank.expect_error<UsageError>([&] { Channel{rank.group}; }, {"=mpi needs", "mpirun"});
    if (rank.id() == 1) rank.group->environment.transport = TransportChoice::automatic;
    rank.expect_error<MismatchError>([&] { Channel{rank.group}; },
                                     {"mpi on rank 0 but auto on rank 1"});
  });
}

TEST_CASE("a plan larger than the machine is refused at once") {
  run(shm_platform(), 2, [](Rank& rank) {
    rank.expect_error<Error>(
        [&] { Reducer(rank.communicator(), rank.specs({std::size_t{1} << 42})); },
        {"cannot reserve 16 TiB of shared memory"});
  });
}

// It needs 17 GiB of memory. Run it with: build/bin/engine-tests "[large]"
TEST_CASE("a tensor of more than 2^31 elements is averaged", "[.][large]") {
  constexpr std::size_t count = (std::size_t{1} << 31) + 1001;
  run(
      shm_platform(), 2,
      [](Rank& rank) {
        rank.group->chunk_bytes = 128 << 10;
        Reducer reducer(rank.communicator(), rank.specs({count}, DType::bf16));
        const auto bits = [](std::size_t i, int offset) {
          return oracle::encode(DType::bf16, static_cast<double>(i % 97) + offset);
        };
        std::vector<std::uint16_t> gradient(count);
        for (std::size_t i = 0; i < count; ++i) {
          gradient[i] = i < 97 ? bits(i, 2 * rank.id()) : gradient[i - 97];
        }
        reducer.ready(0, {gradient.data(), count, DType::bf16});
        reducer.finish();
        const auto* result = static_cast<const std::uint16_t*>(reducer.result(0));
        std::size_t wrong = 0;
        for (std::size_t i = 0; i < count; ++i) {
          wrong += result[i] != (i < 97 ? bits(i, 1) : result[i - 97]) ? 1 : 0;
        }
        rank.expect(wrong == 0, cat("no wrong element, not ", wrong));
      },
      std::chrono::minutes(5));
}

}  // namespace
}  // namespace brigade::test
