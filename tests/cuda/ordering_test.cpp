// Rounds in which the host runs ahead and never waits, so that only events keep the streams apart.
#include "bucket/round.h"
#include "support/rig.h"

namespace brigade::test {
namespace {

constexpr std::size_t count = 300;
constexpr std::size_t bytes = count * sizeof(float);
constexpr int rounds = 6;
constexpr int trials = 8;  // the simulation draws a new order of streams each time

// Everything is uploaded beforehand, so that a round only queues work.
class Bench {
 public:
  explicit Bench(Rank& rank) : rank_(rank), memory_(rank.device->allocate(areas * bytes)) {
    for (int round = 0; round < rounds; ++round) {
      rank.write(input(round), integers(count, rank.id() * 100 + round));
    }
    rank.write(junk(), Values(count, oracle::kNan));
    rank.device->record(rank.stream())->synchronize();
  }

  // Made by work on `stream`, in memory that the release hands to that stream's next kernel.
  Gradient produce(int round, Stream stream, int which = 0) {
    std::byte* data = area(2 * rounds + 1 + which);
    rank_.device->copy(stream, data, input(round), bytes);
    return {data, count, DType::fp32, stream,
            [=, this] { rank_.device->copy(stream, data, junk(), bytes); }};
  }

  void consume(int round, const void* result, Stream stream) {
    rank_.device->copy(stream, area(rounds + round), result, bytes);
  }

  void expect_means(Stream consumer, double times = 1) {
    rank_.device->record(consumer)->block(rank_.stream());
    for (int round = 0; round < rounds; ++round) {
      Values mean =
          mean_over(rank_.size(), [&](int r) { return integers(count, r * 100 + round); });
      for (double& value : mean) value *= times;
      rank_.expect(rank_.read(area(rounds + round), count), mean);
    }
  }

 private:
  static constexpr int areas = 2 * rounds + 4;
  std::byte* area(int index) const { return memory_.get() + index * bytes; }
  std::byte* input(int round) const { return area(round); }
  std::byte* junk() const { return area(2 * rounds); }

  Rank& rank_;
  std::shared_ptr<std::byte> memory_;
};

TEST_CASE("the reduction follows the producer, and the consumer and the free follow it") {
  const int ranks = GENERATE(1, 2);
  const bool one_stream = GENERATE(true, false);
  run_everywhere(ranks, [&](Rank& rank) {
    Reducer reducer(rank.communicator(), rank.specs({count}));
    const auto other = rank.device->make_stream();
    Stream consumer = one_stream ? rank.stream() : other.get();
    for (int trial = 0; trial < trials; ++trial) {
      Bench bench(rank);
      for (int round = 0; round < rounds; ++round) {
        reducer.ready(0, bench.produce(round, rank.stream()));
        reducer.finish(consumer);
        bench.consume(round, reducer.result(0), consumer);
      }
      bench.expect_means(consumer);
    }
  });
}

TEST_CASE("parts that are accumulated on different streams, or late, are added one at a time") {
  const int ranks = GENERATE(1, 2);
  run_everywhere(ranks, [](Rank& rank) {
    Reducer reducer(rank.communicator(), rank.specs({count}));
    const std::array streams{rank.device->make_stream(), rank.device->make_stream(),
                             rank.device->make_stream()};
    for (int trial = 0; trial < trials; ++trial) {
      Bench bench(rank);
      for (int round = 0; round < rounds; ++round) {
        reducer.accumulate(0, bench.produce(round, streams[0].get(), 0));
        reducer.ready(0, bench.produce(round, streams[1].get(), 1));
        reducer.accumulate(0, bench.produce(round, streams[2].get(), 2));
        reducer.finish(rank.stream());
        bench.consume(round, reducer.result(0), rank.stream());
      }
      bench.expect_means(rank.stream(), 3);
    }
  });
}

TEST_CASE("a reducer that is destroyed while its GPU is behind still delivers") {
  const int ranks = GENERATE(1, 2);
  run_everywhere(ranks, [](Rank& rank) {
    Bench bench(rank);
    std::vector<Lease> leases;  // so that no memory is freed, which would wait for the GPU
    for (int round = 0; round < rounds; ++round) {
      BucketReducer reducer(std::make_shared<Channel>(rank.group), {{rank.specs({count})[0]}}, {});
      Round one(reducer);
      one.ready(0, bench.produce(round, rank.stream()));
      const RoundResult result = one.finish([&](DeviceId) { return rank.stream(); });
      leases.push_back(result.layout->slot(0).lease());
      bench.consume(round, result.layout->slot(0).address(), rank.stream());
    }
    bench.expect_means(rank.stream());
  });
}

TEST_CASE("one reducer takes tensors on the host and on a GPU, and a broadcast reaches every GPU") {
  const int ranks = GENERATE(1, 3);
  run_everywhere(ranks, [&](Rank& rank) {
    const auto channel = std::make_shared<Channel>(rank.group);
    auto specs = rank.specs({count, 2});
    specs[1].device = {};
    BucketReducer reducer(channel, {{specs[0]}, {specs[1]}}, {});
    std::array<float, 2> host{1, static_cast<float>(rank.id())};
    Round round(reducer);
    round.ready(1, {host.data(), 2});
    round.ready(0, rank.gradient(Values(count, rank.id())));
    const RoundResult result =
        round.finish([&](DeviceId id) { return id == DeviceId{} ? nullptr : rank.stream(); });
    const double mean = (ranks - 1) / 2.0;
    rank.expect(rank.read(result.layout->slot(0).address(), count), Values(count, mean));
    rank.expect(reinterpret_cast<float*>(result.layout->slot(1).address())[1] == mean,
                "the host's mean");

    void* data = rank.gradient(integers(count, rank.id())).data;
    channel->run({OpKind::broadcast, bytes}, Arrays::broadcast(data, bytes, ranks - 1),
                 rank.device->id(), rank.stream());
    rank.expect(rank.read(data, count), integers(count, ranks - 1));
  });
}

}  // namespace
}  // namespace brigade::test
