// What the host's transports promise beyond the reducer's own behaviour.
#include <sys/mman.h>

#include <cstring>
#include <latch>
#include <numeric>
#include <thread>

#include "support/rig.h"
#include "transport/channel.h"
#include "transport/shm/collectives.h"
#include "transport/shm/node.h"

namespace brigade::test {
namespace {

using Integers = std::vector<std::int32_t>;

shm::Arithmetic addition() {
  return {"int32, sum", 4, [](auto inputs, auto outputs, std::size_t count) {
            for (std::size_t i = 0; i < count; ++i) {
              std::int32_t total = 0;
              for (const void* input : inputs) total += static_cast<const std::int32_t*>(input)[i];
              for (void* output : outputs) static_cast<std::int32_t*>(output)[i] = total;
            }
          }};
}

Integers ramp(std::size_t count, int start, int slope = 1) {
  Integers numbers(count);
  for (std::size_t i = 0; i < count; ++i) numbers[i] = start + slope * static_cast<int>(i);
  return numbers;
}

// Here all ranks see the control blocks at the same addresses, so ThreadSanitizer can follow the
// protocol.
void run_on_common_memory(int ranks, const std::function<void(Rank&, shm::Pipeline&)>& body) {
  constexpr std::size_t stage_bytes = 512;
  std::vector<std::shared_ptr<std::byte>> controls(ranks);
  const std::size_t bytes = shm::Pipeline::control_bytes(stage_bytes);
  for (auto& control : controls) control = shm::map_segment(shm::create_segment(bytes), bytes);
  run(shm_platform(), ranks, [&](Rank& rank) {
    shm::Pipeline pipeline(rank.group->members, 1, controls, stage_bytes);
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

    const std::vector tasks{
        shm::allreduce(pipeline, summed.data(), count, addition()),
        shm::broadcast(pipeline, sent.data(), count * 4, n - 1, "int32"), shm::barrier(),
        shm::allgather(pipeline, own.data(), outputs, count * 4, "int32"),
        shm::reduce_scatter(pipeline, inputs, scattered.data(), count, addition())};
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
    for (int i = 0; i < 1000; ++i) pipeline.submit(last = shm::barrier(), shm::Driver::caller);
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
        const EventPtr event = channel.host().allreduce_or(flags);
        rank.expect_error<TimeoutError>([&] { event->synchronize(std::chrono::milliseconds(200)); },
                                        {"0.2 s"});
        channel.abort(std::make_exception_ptr(Error("enough")));
      }
      over.arrive_and_wait();
    });
  }
}

// All that a new transport on the host has to do with its tracker.
TEST_CASE("a tracker numbers and keeps the headers, and stops at the first failure") {
  run(shm_platform(), 1, [](Rank& rank) {
    rank.group->watch();
    HostDevice device(rank.group->members.wait_policy);
    HostOpTracker ops(rank.group->members, "test", HeaderCheck::at_close, device);
    const auto stream = device.make_stream();
    const auto submit = [&](std::function<void()> work) {
      ops.begin(stream.get(), {OpKind::barrier, 0});
      ops.enqueue(stream.get(), std::move(work));
      return ops.end(stream.get());
    };
    std::vector<std::uint64_t> ran;
    const auto note = [&] { ran.push_back(ops.running().sequence); };
    submit(note);
    submit(note)->synchronize();
    rank.expect(ops.idle(), "nothing pending");
    rank.expect(ops.take_unchecked().size() == 2 && ops.take_unchecked().empty(), "two headers");
    submit([] { throw Error("the cable is cut"); });
    rank.expect_error<Error>([&] { submit(note)->synchronize(); }, {"the cable is cut"});
    rank.expect(ran == std::vector<std::uint64_t>{0, 1}, "only those before the failure ran");
  });
}

TEST_CASE("after a failure the memory that a network may still write to is never unmapped") {
  run(shm_platform(), 1, [](Rank& rank) {
    HostDevice device(rank.group->members.wait_policy);
    HostOpTracker ops(rank.group->members, "test", HeaderCheck::at_close, device);
    auto memory = device.allocate(1);
    std::byte* address = memory.get();
    ops.enqueue(nullptr, [] { throw Error("the cable is cut"); });
    memory.reset();
    unsigned char state = 0;
    rank.expect(mincore(address, 1, &state) == 0, "the page still mapped");
  });
}

TEST_CASE("a tracker's abort returns only when the running work has ended") {
  run(shm_platform(), 1, [](Rank& rank) {
    HostDevice device(rank.group->members.wait_policy);
    HostOpTracker ops(rank.group->members, "test", HeaderCheck::at_close, device);
    std::latch running(1);
    std::atomic<bool> ended{false};
    const auto stream = device.make_stream();
    ops.enqueue(stream.get(), [&] {
      running.count_down();
      while (!device.fault().is_set()) std::this_thread::yield();
      std::this_thread::sleep_for(std::chrono::milliseconds(50));  // it is slow to stop
      ended = true;
    });
    running.wait();
    ops.abort(std::make_exception_ptr(Error("given up")));
    rank.expect(ended, "the work ended");
  });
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
