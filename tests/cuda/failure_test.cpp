// What only the fake can show: broken machines, and what the host does and does not ask of a GPU.
#include <barrier>
#include <optional>

#include "bucket/overlap.h"
#include "bucket/round.h"
#include "cuda/fake.h"
#include "device/cuda/device.h"
#include "support/rig.h"

namespace brigade::test {
namespace {

using namespace std::chrono_literals;
using Words = std::vector<std::string>;

BucketReducer make_reducer(Rank& rank, const std::vector<std::size_t>& counts,
                           const Options& options = {}) {
  std::vector<TensorEntry> entries;
  for (const auto& spec : rank.specs(counts)) entries.push_back({spec});
  return {std::make_shared<Channel>(rank.group), entries, options};
}

Readers own_stream(Rank& rank) {
  return [&rank](DeviceId) { return rank.stream(); };
}

// Two ranks, of which rank r asks for `gpus[r]`, must both be refused.
void expect_refusal(const fake::Trouble& trouble, const Words& words,
                    std::array<int, 2> gpus = {0, 1}) {
  const fake::Troubled troubled(trouble);
  const int before = fake::live_objects();
  run(shm_platform(), 2, [&](Rank& rank) {
    const TensorSpec tensor{"t", 1 << 20, DType::fp32, DeviceId::cuda(gpus.at(rank.id()))};
    rank.expect_error<Error>([&] { Reducer(rank.communicator(), {tensor}); }, words);
  });
  CHECK(fake::live_objects() == before);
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
  const int before = fake::live_objects();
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
    const fake::Counts steady = fake::counts();
    descent.optimizer.step(rank.stream());
    const fake::Counts after = fake::counts();
    rank.expect(after.allocations == steady.allocations, "no allocation in a steady step");
    rank.expect((after.collectives > steady.collectives) == (rank.id() < 5),
                "all-gathers only where a host has several ranks");
    Values expected = integers(Descent::count, 0);
    for (double& value : expected) value = 0 - value * (1 + 2 + 3);
    rank.expect(rank.read(descent.weights[1], Descent::count), expected);
  });
  CHECK(fake::live_objects() == before);
}

TEST_CASE("when memory runs out, the framework's cache is emptied before the error") {
  std::optional<fake::Troubled> full;
  run_everywhere(1, [&](Rank& rank) {
    rank.group->release_gpu_cache = [&] { full.reset(); };
    full.emplace(fake::Trouble{.memory = 1 << 20});
    const Reducer reducer(rank.communicator(), rank.specs({1 << 20}));
    rank.expect(!full, "the cache released");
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
  const int before = fake::live_objects();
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
      const fake::Frozen frozen;  // a step that polled for the GPU would now never end
      const fake::Counts first = fake::counts();
      step();
      const fake::Counts last = fake::counts();
      rank.expect(last.waits == first.waits, "no wait");
      rank.expect(last.allocations == first.allocations, "no allocation");
      rank.expect(last.casts == first.casts + 4, "one pack and one mean for each bucket");
      together.arrive_and_wait();
    }
    rank.expect(rank.read(reducer.slot(17).address(), 5, DType::bf16), Values(5, 0.5));
  });
  CHECK(fake::live_objects() == before);
}

TEST_CASE("a healthy communicator is not aborted, which would drop what it has yet to send") {
  const int before = fake::live_objects();
  run_everywhere(2, [](Rank& rank) {
    const int aborts = fake::counts().aborts;
    { const Reducer dropped(rank.communicator(), rank.specs({4})); }
    rank.expect(fake::counts().aborts == aborts, "no abort");
  });
  CHECK(fake::live_objects() == before);
}

TEST_CASE("events are used again") {
  run_everywhere(1, [](Rank& rank) {
    rank.device->record(rank.stream());
    const int made = fake::counts().events;
    for (int i = 0; i < 10; ++i) rank.device->record(rank.stream());
    rank.expect(fake::counts().events == made, "no new event");
  });
}

TEST_CASE("held launches wait for the close, whether or not the peers hold theirs") {
  run_everywhere(2, [](Rank& rank) {
    auto reducer = make_reducer(rank, {4, 4}, {.bucket_tensors = 1});
    Round round(reducer, {.hold_gpu_buckets = rank.id() == 0});
    const std::array gradients{rank.gradient(Values(4, rank.id())), rank.gradient(Values(4, 3))};
    const int before = fake::counts().collectives;
    round.ready(1, gradients[1]);
    round.ready(0, gradients[0]);
    rank.expect(fake::counts().collectives == before + 2 * rank.id(), "launches only if not held");
    if (rank.id() == 0) {
      rank.expect_error<UsageError>([&] { round.wait(1, own_stream(rank)); }, {"0 is held"});
    }
    const RoundResult result = round.finish(own_stream(rank));
    rank.expect(rank.read(result.layout->slot(0).address(), 4), Values(4, 0.5));
  });
}

TEST_CASE("buckets leave during backward only where no other collective can come between") {
  run_everywhere(2, [](Rank& rank) {
    auto reducer = make_reducer(rank, {4});
    std::optional<GpuActivity> activity = GpuActivity{0};
    Overlap overlap([&] { return activity; }, {});
    const auto overlaps = [&](bool with_collective = false) {
      const Gradient gradient = rank.gradient(Values(4, rank.id()));
      const int before = fake::counts().collectives;
      const auto decision = overlap.decide();
      Round round(reducer, {.hold_gpu_buckets = decision.hold});
      round.ready(0, gradient);
      const bool launched = fake::counts().collectives > before;
      if (with_collective) ++*activity->collectives;
      if (overlap.saw_collectives(decision)) round.flags().set(RoundFlag::other_collectives);
      round.flush();
      round.fence(own_stream(rank));
      rank.expect(rank.read(reducer.slot(0).address(), 4), Values(4, 0.5));
      overlap.learn(round.finish(own_stream(rank)).flags.has(RoundFlag::other_collectives));
      return launched;
    };
    rank.expect(!overlaps(), "the first round held");
    ++*activity->collectives;
    rank.expect(overlaps(), "overlap, since collectives between rounds do not count");
    activity->reducers = true;
    rank.expect(!overlaps(), "a round held beside another reducer");
    activity->reducers = false;
    rank.expect(overlaps(rank.id() == 1), "overlap again without it");
    rank.expect(!overlaps() && !overlaps(), "every rank holding, once one has seen a collective");
    activity.reset();
    rank.expect(overlaps(), "overlap if the user vouches for the order");
  });
}

TEST_CASE("GPU operations that differ between ranks are named at the close") {
  const bool extra = GENERATE(false, true);
  run_everywhere(2, [&](Rank& rank) {
    auto reducer = make_reducer(rank, {4});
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
  std::optional<fake::Troubled> troubled;
  std::barrier ready(
      2, [&]() noexcept { troubled.emplace(fake::Trouble{.nccl_rank = 1, .stuck = true}); });
  const auto accumulate = GENERATE(Accumulate::native, Accumulate::fp32);
  run_everywhere(
      2,
      [&](Rank& rank) {
        rank.group->members.log = {};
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
            {"is in bucket allreduce #4 (256 x bf16", "on its GPU within 2 s"});
      },
      2s);
}

TEST_CASE("aborting a channel frees the GPU's stream without waiting for the deadline") {
  std::optional<fake::Troubled> troubled;
  run_everywhere(
      1,
      [&](Rank& rank) {
        rank.group->members.log = {};
        Channel channel(rank.group);
        Transport& transport = channel.transport(rank.device->id());
        void* data = rank.gradient(Values(4, 1)).data;
        troubled.emplace(fake::Trouble{.nccl_rank = 0, .stuck = true});
        const EventPtr event = transport.broadcast(data, 16, 0, rank.device->record(rank.stream()));
        channel.abort(std::make_exception_ptr(Error("given up")));
        rank.expect_error<Error>([&] { event->synchronize(); }, {"given up"});
      },
      5s);
}

TEST_CASE("an asynchronous NCCL error frees the stream without waiting for the deadline") {
  std::optional<fake::Troubled> troubled;
  run_everywhere(1, [&](Rank& rank) {
    rank.group->members.log = {};
    Reducer reducer(rank.communicator(), rank.specs({4}));
    const Gradient gradient = rank.gradient(Values(4, 1));
    // The call itself must go well, so the error comes after it.
    troubled.emplace(fake::Trouble{.nccl_rank = 0, .stuck = true});
    reducer.ready(0, gradient);
    reducer.finish(rank.stream());
    const fake::Troubled worse({.nccl_rank = 0, .async_error = ncclRemoteError});
    rank.expect(rank.read(reducer.result(0), 4), Values(4, oracle::kNan));
    rank.expect_error<PeerError>([&] { reducer.finish(rank.stream()); },
                                 {"rank 0", "cuda:0", "remote process exited", "last words"});
  });
}

TEST_CASE("an NCCL call that fails is an error on every rank, and gradients are handed back") {
  std::optional<fake::Troubled> troubled;
  std::barrier ready(2, [&]() noexcept {
    troubled.emplace(fake::Trouble{.nccl_rank = 1, .call_result = ncclSystemError});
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
