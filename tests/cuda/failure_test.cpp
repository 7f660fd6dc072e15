// What only the simulation can show: broken machines, and what the host does and does not ask of a
// GPU.
#include <barrier>
#include <optional>

#include "bucket/round.h"
#include "cuda/support.h"
#include "device/cuda/device.h"
#include "support/rig.h"

namespace brigade::test {
namespace {

using namespace std::chrono_literals;
using Words = std::vector<std::string>;

// Two ranks, of which rank r asks for `gpus[r]`, must both be refused.
void expect_refusal(const simulation::Trouble& trouble, const Words& words,
                    std::array<int, 2> gpus = {0, 1}) {
  const simulation::Troubled troubled(trouble);
  const int before = simulation::live_objects();
  run(shm_platform(), 2, [&](Rank& rank) {
    const TensorSpec tensor{"t", 1 << 20, DType::fp32, DeviceId::cuda(gpus.at(rank.id()))};
    rank.expect_error<Error>([&] { Reducer(rank.communicator(), {tensor}); }, words);
  });
  CHECK(simulation::live_objects() == before);
}

TEST_CASE(
    "a machine that cannot do the job is refused on every rank, with the cause and the cure") {
  expect_refusal({.driver = cudaErrorNoDevice}, {"sees no GPU", "CUDA_VISIBLE_DEVICES"});
  expect_refusal({.driver = cudaErrorInsufficientDriver},
                 {"supports CUDA 11.8", "Update the driver"});
  expect_refusal({.gpus = 1}, {"rank 1: there is no cuda:1", "sees 1 GPU", "no more ranks"});
  expect_refusal(
      {}, {"rank 0 and rank 1 are on the same card, GPU-a3a3a3a3-a3a3-a3a3-a3a3-a3a3a3a3a3a3."},
      {3, 3});
  expect_refusal({.nccl_version = NCCL_VERSION(2, 21, 5)}, {"NCCL 2.21.5", "too old", "2.28.0"});
  expect_refusal({.memory = 1 << 20}, {"cannot allocate 4 MiB", "out of memory", "smaller batch"});
  expect_refusal({.gpu_with_bad_arithmetic = 1},
                 {"rank 1: the self-check of cuda:1 failed", "sum of fp32 is wrong at element 25"});
  for (const auto& [kernel, name] : {std::pair{"update", "optimizer's update"},
                                     {"checksum", "checksum"},
                                     {"ncclAllGather", "all-gather"}}) {
    expect_refusal({.gpu_with_bad_arithmetic = 1, .bad_kernel = kernel},
                   {"rank 1: the self-check of cuda:1 failed", cat(name, " of fp32 is wrong")});
  }
}

// Two tensors, of which the second takes many all-gathers.
struct Descent {
  explicit Descent(Rank& rank)
      : rank(rank),
        reducer(rank.communicator(), rank.specs({5, count})),
        weights{rank.gradient(Values(5)).data, rank.gradient(Values(count)).data},
        optimizer(
            reducer, weights,
            {.algorithm = Hyperparameters::Algorithm::sgd, .learning_rate = 1, .momentum = 1}) {}

  void backward() {
    reducer.ready(1, rank.gradient(integers(count, 0)));
    reducer.ready(0, rank.gradient(Values(5, 1)));
    reducer.finish(rank.stream());
  }

  static constexpr std::size_t count = 9000;
  Rank& rank;
  Reducer reducer;
  std::vector<void*> weights;
  Optimizer optimizer;
};

TEST_CASE("an optimizer's weights travel within each host, and its steps may change streams") {
  const int before = simulation::live_objects();
  const Platform hosts = hosts_platform("aabbbc");
  const auto prepare = [&](Group& group) {
    hosts.prepare(group);
    return std::make_shared<cuda::Gpu>(group.members.rank, group.members.wait_policy);
  };
  run({"GPUs on three hosts", prepare}, 6, [](Rank& rank) {
    Descent descent(rank);
    const auto other = rank.device->make_stream();
    descent.backward();
    descent.optimizer.step(rank.stream());
    descent.optimizer.step(other.get());
    const simulation::Counts steady = simulation::counts(rank.id());
    descent.optimizer.step(rank.stream());
    const simulation::Counts after = simulation::counts(rank.id());
    rank.expect(after.allocations == steady.allocations, "no allocation in a steady step");
    rank.expect((after.collectives > steady.collectives) == (rank.id() < 5),
                "all-gathers only where a host has several ranks");
    Values expected = integers(Descent::count, 0);
    for (double& value : expected) value = 0 - value * (1 + 2 + 3);
    rank.expect(rank.read(descent.weights[1], Descent::count), expected);
  });
  CHECK(simulation::live_objects() == before);
}

TEST_CASE("buckets come from the framework's allocator, and go back after their last reader") {
  run_everywhere(1, [&](Rank& rank) {
    std::atomic<std::size_t> lent = 0;
    rank.group->gpu_allocator = [&](int, std::size_t bytes) {
      auto block = rank.device->allocate(bytes);
      // The framework's stream is still writing to it.
      cudaSetDevice(0);
      cudaMemsetAsync(block.get(), 0xff, bytes, static_cast<cudaStream_t>(rank.stream()));
      lent += bytes;
      return GpuBlock{{block.get(), [&lent, block, bytes](void*) { lent -= bytes; }},
                      rank.stream()};
    };
    {
      Reducer reducer(rank.communicator(), rank.specs({1 << 16}));
      rank.expect(lent >= 4 << 16, "the bucket counted");
      reducer.ready(0, rank.gradient(Values(1 << 16, 3)));
      reducer.finish(rank.stream());
      rank.expect(rank.read(reducer.result(0), 1 << 16), Values(1 << 16, 3));
    }
    rank.expect(lent == 0, "all of it returned");
  });
}

TEST_CASE("the user's settings reach NCCL") {
  run_everywhere(1, [](Rank& rank) {
    rank.group->nccl_settings = {{{"max_ctas", 4}, {"traffic_class", 9}}, "Socket"};
    const Reducer reducer(rank.communicator(), rank.specs({4}));
  });
  const ncclConfig_t config = simulation::last_config();
  CHECK(config.maxCTAs == 4);
  CHECK(config.trafficClass == 9);
  CHECK(config.minCTAs == NCCL_CONFIG_UNDEF_INT);
  CHECK(config.netName == std::string("Socket"));
}

TEST_CASE("the next round waits for a stream that was recorded on a lease") {
  run_everywhere(1, [](Rank& rank) {
    auto reducer = make_gpu_reducer(rank, {4});
    const std::array gradients{rank.gradient(Values(4, 1)), rank.gradient(Values(4, 2))};
    const auto step = [&](const Gradient& gradient) {
      Round round(reducer);
      round.ready(0, {gradient.data, 4, DType::fp32, rank.stream()});
      round.finish(own_stream(rank));
    };
    step(gradients[0]);
    const auto side = rank.device->make_stream();
    const auto read = rank.gradient(Values(4)).data;
    rank.device->record(rank.stream())->synchronize();
    auto slow = simulation::occupy(static_cast<cudaStream_t>(side.get()));
    rank.device->copy(side.get(), read, reducer.slot(0).address(), 4 * sizeof(float));
    Leases::add_reader(reducer.slot(0).lease(), side.get());
    step(gradients[1]);
    const EventPtr done = rank.device->record(rank.stream());
    for (int look = 0; look < 100; ++look) done->done();  // the GPU runs all that it can
    slow.reset();
    rank.device->record(side.get())->synchronize();
    rank.expect(rank.read(read, 4), Values(4, 1));
  });
}

TEST_CASE("what counts as zero follows a loss scale that only the GPU knows") {
  run_everywhere(2, [](Rank& rank) {
    auto reducer = make_gpu_reducer(rank, {4});
    void* scale = rank.gradient({1}).data;
    for (const auto& [factor, zeros] : {std::pair{4.0, 2U}, {8.0, 3U}, {0.0, 1U}}) {
      rank.write(scale, {factor});
      Round round(reducer, {.eps = 1, .eps_factor = static_cast<float*>(scale)});
      round.ready(0, rank.gradient({0.5, 3, 4, 8}));
      const RoundStatistics statistics = round.finish(own_stream(rank)).statistics;
      statistics.wait();
      rank.expect(statistics.entries[0].local->zeros == zeros, "the zeros of the own gradient");
      rank.expect(statistics.entries[0].reduced->zeros == zeros, "the zeros of the mean");
    }
  });
}

TEST_CASE("a gradient on the wrong device is refused, and the round goes on") {
  std::array<void*, 2> gradients{};
  std::barrier shared(2);
  run_everywhere(2, [&](Rank& rank) {
    Reducer reducer(rank.communicator(), rank.specs({4}));
    const Gradient mine = rank.gradient(Values(4, 2 * rank.id()));
    gradients.at(rank.id()) = mine.data;
    shared.arrive_and_wait();
    std::array<float, 4> host{};
    rank.expect_error<UsageError>(
        [&] {
          reducer.ready(0, {host.data(), 4});
        },
        {"t0 is on cpu", cat("tensor on cuda:", rank.id())});
    rank.expect_error<UsageError>(
        [&] {
          reducer.ready(0, {gradients.at(1 - rank.id()), 4});
        },
        {cat("t0 is on cuda:", 1 - rank.id())});
    reducer.ready(0, mine);
    reducer.finish(rank.stream());
    rank.expect(rank.read(reducer.result(0), 4), Values(4, 1));
  });
}

TEST_CASE("in the steady state a step neither waits for the GPU nor allocates") {
  std::barrier together(2);
  const int before = simulation::live_objects();
  const auto accumulate = GENERATE(Accumulate::native, Accumulate::fp32);
  run_everywhere(2, [&](Rank& rank) {
    auto specs = rank.specs(std::vector<std::size_t>(600, 5), DType::bf16);
    std::vector<TensorEntry> entries;
    for (const auto& spec : specs) entries.push_back({spec});
    rank.group->scratch_bytes = 1 << 20;
    BucketReducer reducer(std::make_shared<Channel>(rank.group), entries,
                          {.bucket_tensors = 300, .accumulate = accumulate});
    void* data = rank.gradient(Values(5, rank.id()), DType::bf16).data;
    const auto step = [&] {
      Round round(reducer, {.eps = 0});
      for (std::size_t t = 600; t-- > 0;) round.ready(t, {data, 5, DType::bf16, rank.stream()});
      round.finish(own_stream(rank));
    };
    step();
    step();
    rank.device->record(rank.stream())->synchronize();
    together.arrive_and_wait();
    {
      const simulation::Frozen frozen;  // a step that polled for the GPU would now never end
      const simulation::Counts first = simulation::counts(rank.id());
      step();
      const simulation::Counts last = simulation::counts(rank.id());
      rank.expect(last.waits == first.waits, "no wait");
      rank.expect(last.allocations == first.allocations, "no allocation");
      rank.expect(last.casts == first.casts + 4, "one pack and one mean for each bucket");
      together.arrive_and_wait();
    }
    rank.expect(rank.read(reducer.slot(17).address(), 5, DType::bf16), Values(5, 0.5));
  });
  CHECK(simulation::live_objects() == before);
}

TEST_CASE("a healthy communicator is not aborted, which would drop what it has yet to send") {
  const int before = simulation::live_objects();
  run_everywhere(2, [](Rank& rank) {
    const int aborts = simulation::counts(rank.id()).aborts;
    { const Reducer dropped(rank.communicator(), rank.specs({4})); }
    rank.expect(simulation::counts(rank.id()).aborts == aborts, "no abort");
  });
  CHECK(simulation::live_objects() == before);
}

TEST_CASE("events are used again") {
  run_everywhere(1, [](Rank& rank) {
    rank.device->record(rank.stream());
    const int made = simulation::counts(rank.id()).events;
    for (int i = 0; i < 10; ++i) rank.device->record(rank.stream());
    rank.expect(simulation::counts(rank.id()).events == made, "no new event");
  });
}

TEST_CASE("GPU operations that differ between ranks are named at the close") {
  const bool extra = GENERATE(false, true);
  run_everywhere(2, [&](Rank& rank) {
    auto reducer = make_gpu_reducer(rank, {4});
    Round round(reducer, {.divisor = !extra && rank.id() == 1 ? 1 : 2});
    round.ready(0, rank.gradient(Values(4, 1)));
    if (extra && rank.id() == 1) {
      BucketOp(*reducer.slot(0).bucket, {{nullptr, 0, 4}}, {}, {.divisor = 2}).poll();
    }
    rank.expect_error<Error>([&] { round.finish(own_stream(rank)); },
                             extra ? Words{"out of step", "operations on its GPU"}
                                   : Words{"out of step", "4 x fp32, /1", "4 x fp32, /2"});
  });
}

// The hosts end the round, and then wait for their GPUs as a training loop does when it prints.
TEST_CASE("a stuck peer's streams are freed at the deadline, with NaN for gradients") {
  std::optional<simulation::Troubled> troubled;
  std::barrier ready(
      2, [&]() noexcept { troubled.emplace(simulation::Trouble{.nccl_rank = 1, .stuck = true}); });
  const auto accumulate = GENERATE(Accumulate::native, Accumulate::fp32);
  const bool restores_weights = GENERATE(false, true);
  std::atomic<bool> ended = false;
  run_everywhere(
      2,
      [&](Rank& rank) {
        rank.group->members.log = {};
        rank.group->generation->restores_weights = restores_weights;
        rank.group->on_broken_gradients = [&] { ended = true; };
        Reducer reducer(rank.communicator(), rank.specs({256}, DType::bf16),
                        {.accumulate = accumulate});
        const Gradient gradient = rank.gradient(Values(256, 1), DType::bf16);
        ready.arrive_and_wait();
        reducer.ready(0, gradient);
        reducer.finish(rank.stream());
        cudaStreamSynchronize(static_cast<cudaStream_t>(rank.stream()));
        rank.expect(rank.read(reducer.result(0), 256, DType::bf16), Values(256, oracle::kNan));
        rank.expect_error<TimeoutError>(
            [&] { reducer.finish(rank.stream()); },
            {"is in bucket allreduce #6 (256 x bf16", "on its GPU within 2 s"});
      },
      2s);
  CHECK(ended != restores_weights);
}

TEST_CASE("aborting a channel frees the GPU's stream without waiting for the deadline") {
  std::optional<simulation::Troubled> troubled;
  run_everywhere(
      1,
      [&](Rank& rank) {
        rank.group->members.log = {};
        Channel channel(rank.group);
        Transport& transport = channel.transport(rank.device->id());
        void* data = rank.gradient(Values(4, 1)).data;
        troubled.emplace(simulation::Trouble{.nccl_rank = 0, .stuck = true});
        Arrays arrays = Arrays::broadcast(data, 16, 0);
        arrays.pre = rank.device->record(rank.stream());
        const EventPtr event = transport.run({OpKind::broadcast, 16}, arrays);
        channel.abort(std::make_exception_ptr(Error("given up")));
        rank.expect_error<Error>([&] { event->synchronize(); }, {"given up"});
      },
      5s);
}

TEST_CASE("an asynchronous NCCL error frees the stream without waiting for the deadline") {
  std::optional<simulation::Troubled> troubled;
  run_everywhere(1, [&](Rank& rank) {
    rank.group->members.log = {};
    Reducer reducer(rank.communicator(), rank.specs({4}));
    const Gradient gradient = rank.gradient(Values(4, 1));
    // The call itself must go well, so the error comes after it.
    troubled.emplace(simulation::Trouble{.nccl_rank = 0, .stuck = true});
    reducer.ready(0, gradient);
    reducer.finish(rank.stream());
    const simulation::Troubled worse({.nccl_rank = 0, .async_error = ncclRemoteError});
    rank.expect(rank.read(reducer.result(0), 4), Values(4, oracle::kNan));
    rank.expect_error<PeerError>([&] { reducer.finish(rank.stream()); },
                                 {"rank 0", "cuda:0", "remote process exited", "last words"});
  });
}

TEST_CASE("an NCCL call that fails is an error on every rank, and gradients are handed back") {
  std::optional<simulation::Troubled> troubled;
  std::barrier ready(2, [&]() noexcept {
    troubled.emplace(simulation::Trouble{.nccl_rank = 1, .call_result = ncclSystemError});
  });
  run_everywhere(2, [&](Rank& rank) {
    Reducer reducer(rank.communicator(), rank.specs({4}));
    const Gradient gradient = rank.gradient(Values(4, 1));
    ready.arrive_and_wait();
    const auto step = [&] {
      reducer.ready(0, gradient);
      reducer.finish(rank.stream());
    };
    rank.expect_error<Error>(step, {"allreduce failed on rank 1", "unhandled system error"});
    rank.expect(rank.releases == 1, "the gradient released");
  });
}

}  // namespace
}  // namespace brigade::test
