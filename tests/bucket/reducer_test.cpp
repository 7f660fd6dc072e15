// The reducer's behaviour, the same on every device and transport.
#include "bucket/round.h"

#include <latch>
#include <numeric>

#include "support/rig.h"

namespace brigade::test {
namespace {

const std::vector<std::size_t> counts{1, 1001, 0, 17, 256, 3, 2500, 64};

Values part(int rank, std::size_t tensor, int round = 0) {
  return integers(counts[tensor], rank * 1000 + tensor * 50 + round);
}

Values plus(Values a, const Values& b) {
  for (std::size_t i = 0; i < a.size(); ++i) a[i] += b[i];
  return a;
}

void mark_all(Rank& rank, Reducer& reducer, int round = 0) {
  for (std::size_t t = counts.size(); t-- > 0;) {
    reducer.ready(t, rank.gradient(part(rank.id(), t, round)));
  }
}

void expect_means(Rank& rank, const Reducer& reducer, int round = 0, DType type = DType::fp32) {
  for (std::size_t t = 0; t < counts.size(); ++t) {
    rank.expect(rank.read(reducer.result(t), counts[t], type),
                mean_over(
                    rank.size(), [&](int r) { return part(r, t, round); }, type));
  }
}

TEST_CASE("every rank gets the mean, in whatever order its gradients arrive") {
  const int ranks = GENERATE(1, 2, 3, 4, 8);
  const DType type = GENERATE(DType::fp32, DType::fp64, DType::fp16, DType::bf16);
  INFO(name_of(type));
  run_everywhere(ranks, [&](Rank& rank) {
    Reducer reducer(rank.communicator(), rank.specs(counts, type), {.bucket_bytes = 3000});
    std::vector<std::size_t> order(counts.size());
    std::iota(order.begin(), order.end(), 0);
    std::minstd_rand random(rank.id() + 1);
    for (int round = 0; round < 3; ++round) {
      std::shuffle(order.begin(), order.end(), random);
      for (const auto t : order) reducer.ready(t, rank.gradient(part(rank.id(), t, round), type));
      reducer.finish(rank.stream());
      expect_means(rank, reducer, round, type);
      rank.expect(rank.releases == (round + 1) * std::ssize(counts), "one release a gradient");
    }
  });
}

TEST_CASE("with averaging off the result is the sum") {
  const auto accumulate = GENERATE(Accumulate::fp32, Accumulate::native);
  run_everywhere(3, [&](Rank& rank) {
    Reducer reducer(rank.communicator(), rank.specs(counts),
                    {.average = false, .accumulate = accumulate});
    mark_all(rank, reducer);
    reducer.finish(rank.stream());
    rank.expect(rank.read(reducer.result(1), counts[1]),
                plus(plus(part(0, 1), part(1, 1)), part(2, 1)));
  });
}

TEST_CASE("an absent gradient counts as zero, and one that no rank has gives no result") {
  run_everywhere(3, [](Rank& rank) {
    Reducer reducer(rank.communicator(), rank.specs(counts), {.bucket_tensors = 3});
    mark_all(rank, reducer);  // so that the slots hold old values
    reducer.finish(rank.stream());
    if (rank.id() != 1) reducer.ready(6, rank.gradient(part(rank.id(), 6)));
    reducer.finish(rank.stream());
    rank.expect(rank.read(reducer.result(6), counts[6]),
                mean_over(3, [](int r) { return r == 1 ? Values(counts[6]) : part(r, 6); }));
    rank.expect(reducer.result(1) == nullptr, "no result for an unused tensor");
  });
}

TEST_CASE("accumulated and late parts are each counted once") {
  const bool average = GENERATE(true, false);
  run_everywhere(4, [&](Rank& rank) {
    Reducer reducer(rank.communicator(), rank.specs(counts),
                    {.bucket_tensors = 2, .average = average});
    for (int round = 0; round < 2; ++round) {
      reducer.accumulate(1, rank.gradient(part(rank.id(), 1, 1)));
      reducer.accumulate(1, rank.gradient(part(rank.id(), 1, 2)));
      reducer.accumulate(3, rank.gradient(part(rank.id(), 3)));  // and never marked ready
      for (const std::size_t t : {7, 6, 5, 4, 2, 1, 0}) {
        reducer.ready(t, rank.gradient(part(rank.id(), t)));
      }
      if (rank.id() == 2) reducer.accumulate(6, rank.gradient(part(9, 6)));
      reducer.finish(rank.stream());

      const auto expect = [&](std::size_t t, const std::function<Values(int)>& whole) {
        Values expected = mean_over(4, whole);
        for (double& value : expected) value *= average ? 1 : 4;
        rank.expect(rank.read(reducer.result(t), counts[t]), expected);
      };
      expect(1, [](int r) { return plus(plus(part(r, 1, 1), part(r, 1, 2)), part(r, 1)); });
      expect(3, [](int r) { return part(r, 3); });
      expect(6, [](int r) { return r == 2 ? plus(part(r, 6), part(9, 6)) : part(r, 6); });
      expect(7, [](int r) { return part(r, 7); });
    }
  });
}

TEST_CASE("a gradient written into its slot is reduced in place, across the re-plan") {
  run_everywhere(2, [](Rank& rank) {
    Reducer reducer(rank.communicator(), rank.specs(counts), {.bucket_tensors = 3});
    for (int round = 0; round < 3; ++round) {
      for (std::size_t t = 0; t < counts.size(); ++t) {
        rank.write(reducer.slot(t), part(rank.id(), t, round));
        reducer.ready(t, {reducer.slot(t), counts[t], DType::fp32, rank.stream()});
      }
      reducer.finish(rank.stream());
      expect_means(rank, reducer, round);
    }
  });
}

TEST_CASE("one tensor can be awaited before the round ends, or copied back") {
  run_everywhere(2, [](Rank& rank) {
    Reducer reducer(rank.communicator(), rank.specs(counts), {.bucket_tensors = 2});
    Gradient kept = rank.gradient(part(rank.id(), 1));
    kept.release = nullptr;
    kept.copy_back = true;
    reducer.ready(1, kept);
    reducer.ready(7, rank.gradient(part(rank.id(), 7)));
    rank.expect_error<UsageError>([&] { reducer.wait(7); }, {"t7", "bucket 0 still lacks t6"});
    reducer.ready(6, rank.gradient(part(rank.id(), 6)));
    rank.expect(rank.read(reducer.wait(6, rank.stream()), counts[6]),
                mean_over(2, [](int r) { return part(r, 6); }));
    reducer.finish(rank.stream());
    rank.expect(rank.read(kept.data, counts[1]), mean_over(2, [](int r) { return part(r, 1); }));
  });
}

TEST_CASE("after the first round the plan follows rank 0's order, unless the cuts were given") {
  using Buckets = std::vector<std::vector<std::size_t>>;
  run_everywhere(2, [](Rank& rank) {
    Reducer counted(rank.communicator(), rank.specs({4, 4, 4, 4}), {.bucket_tensors = 2});
    Reducer split(rank.communicator(), rank.specs({4, 4, 4, 4}), {.bucket_splits = {{1}}});
    rank.expect(counted.buckets() == Buckets{{3, 2}, {1, 0}}, "reverse order at first");
    for (Reducer* reducer : {&counted, &split}) {
      for (const std::size_t t : rank.id() == 0 ? std::vector{2, 0, 3} : std::vector{0, 1, 2, 3}) {
        reducer->ready(t, rank.gradient(Values(4, 1)));
      }
      reducer->finish(rank.stream());
    }
    rank.expect(counted.buckets() == Buckets{{2, 0}, {3, 1}}, "rank 0's order, the unused last");
    rank.expect(split.buckets() == Buckets{{3, 2}, {1, 0}}, "the given cuts");
  });
}

TEST_CASE("ranks that list their tensors in different orders are matched by name") {
  run_everywhere(2, [](Rank& rank) {
    auto specs = rank.specs({8, 8, 8});
    if (rank.id() == 1) std::reverse(specs.begin(), specs.end());
    Reducer reducer(rank.communicator(), specs, {.bucket_tensors = 2});
    const std::size_t t0 = rank.id() == 0 ? 0 : 2;
    for (int round = 0; round < 2; ++round) {
      reducer.ready(t0, rank.gradient(Values(8, 1 + 2 * rank.id())));
      reducer.finish(rank.stream());
      rank.expect(rank.read(reducer.result(t0), 8), Values(8, 2));
      rank.expect(reducer.result(2 - t0) == nullptr, "t2 unused");
    }
  });
}

TEST_CASE("16-bit means neither overflow nor lose bits on the way") {
  const auto mean_of = [](DType type, const Values& parts, double expected, Accumulate accumulate) {
    run_everywhere(static_cast<int>(parts.size()), [&](Rank& rank) {
      Reducer reducer(rank.communicator(), rank.specs({333}, type), {.accumulate = accumulate});
      reducer.ready(0, rank.gradient(Values(333, parts[rank.id()]), type));
      reducer.finish(rank.stream());
      rank.expect(rank.read(reducer.result(0), 333, type), Values(333, expected));
    });
  };
  mean_of(DType::fp16, {40000, 40000}, 40000, Accumulate::native);
  mean_of(DType::fp16, {40000, 40000}, 40000, Accumulate::fp32);
  mean_of(DType::fp16, {0x1p-24, 0x1p-24}, 0x1p-24, Accumulate::fp32);
  mean_of(DType::bf16, {256, 1, 1, 0}, 64.5, Accumulate::fp32);
  mean_of(DType::bf16, {1, 0, 256, 1}, 64.5, Accumulate::fp32);
}

TEST_CASE("a wire type rounds what is allowed, and nothing else") {
  const DType wire = GENERATE(DType::fp16, DType::bf16);
  run_everywhere(2, [&](Rank& rank) {
    auto specs = rank.specs({700, 700, 700});
    specs[1].normalization = true;
    Reducer reducer(rank.communicator(), specs,
                    {.accumulate = Accumulate::fp32, .wire_dtype = wire, .wire_deny = {"t2"}});
    const std::vector parts{oracle::sample(DType::fp32, 700, 0),
                            oracle::sample(DType::fp32, 700, 1)};
    for (std::size_t t = 0; t < 3; ++t) reducer.ready(t, rank.gradient(parts[rank.id()]));
    reducer.finish(rank.stream());
    for (std::size_t t = 0; t < 3; ++t) {
      rank.expect(rank.read(reducer.result(t), 700),
                  oracle::mean(parts, DType::fp32, DType::fp32, 2, t == 0 ? wire : DType::fp32));
    }
  });
}

TEST_CASE("the pass measures each tensor, before and after") {
  run_everywhere(2, [](Rank& rank) {
    std::vector<TensorEntry> entries;
    for (const auto& spec : rank.specs(counts)) entries.push_back({spec});
    BucketReducer reducer(std::make_shared<Channel>(rank.group), entries, {.bucket_tensors = 3});
    const auto values = [](int r, std::size_t t) {
      return t == 4 && r == 1 ? Values(counts[t])
                              : oracle::sample(DType::fp32, counts[t], r * 10 + t, true);
    };
    for (int round = 0; round < 2; ++round) {
      Round one(reducer, {.eps = 0.01});
      for (std::size_t t = 0; t < counts.size(); ++t) {
        if (t != 4 || rank.id() != 1) one.ready(t, rank.gradient(values(rank.id(), t)));
      }
      const auto statistics = one.finish([&](DeviceId) { return rank.stream(); }).statistics;
      statistics.wait();
      for (std::size_t t = 0; t < counts.size(); ++t) {
        rank.check([=, id = rank.id(), local = *statistics.entries[t].local,
                    reduced = *statistics.entries[t].reduced] {
          oracle::require_statistics(local, values(id, t), 0.01);
          oracle::require_statistics(reduced, mean_over(2, [&](int r) { return values(r, t); }),
                                     0.01);
        });
      }
    }
  });
}

TEST_CASE("a leased result keeps its values through later rounds") {
  run_everywhere(2, [](Rank& rank) {
    std::vector<TensorEntry> entries;
    for (const auto& spec : rank.specs(counts)) entries.push_back({spec});
    BucketReducer reducer(std::make_shared<Channel>(rank.group), entries, {});
    std::vector<std::pair<Lease, void*>> kept;
    for (int round = 0; round < 4; ++round) {
      Round one(reducer);
      for (std::size_t t = 0; t < counts.size(); ++t)
        one.ready(t, rank.gradient(part(rank.id(), t, round)));
      const RoundResult result = one.finish([&](DeviceId) { return rank.stream(); });
      const SlotRef slot = result.layout->slot(6);
      if (rank.id() == 0 || round == 2) {
        kept.emplace_back(slot.lease(), slot.address());
      }
    }
    for (std::size_t i = 0; i < kept.size(); ++i) {
      const int round = rank.id() == 0 ? static_cast<int>(i) : 2;
      rank.expect(rank.read(kept[i].second, counts[6]),
                  mean_over(2, [&](int r) { return part(r, 6, round); }));
    }
  });
}

TEST_CASE("a trainer that abandons after any error loses only the steps that failed") {
  run_everywhere(3, [](Rank& rank) {
    Reducer reducer(rank.communicator(), rank.specs(counts), {.bucket_tensors = 2});
    std::vector<int> lost;
    for (int step = 0; step < 6; ++step) {
      try {
        if ((step == 1 && rank.id() == 1) || (step == 2 && rank.id() == 2)) {
          throw std::runtime_error("before the first gradient");
        }
        mark_all(rank, reducer, step);
        reducer.finish(rank.stream());
        expect_means(rank, reducer, step);
      } catch (const std::runtime_error&) {
        reducer.abandon();
        lost.push_back(step);
      }
    }
    rank.expect(lost == std::vector{1, 2}, "only steps 1 and 2 are lost");
  });
}

TEST_CASE("when one rank abandons a round the others throw, and the next round is right") {
  run_everywhere(3, [](Rank& rank) {
    Reducer reducer(rank.communicator(), rank.specs(counts), {.bucket_tensors = 2});
    if (rank.id() == 1) {
      reducer.ready(7, rank.gradient(part(1, 7)));
      reducer.abandon();
    } else {
      mark_all(rank, reducer);
      rank.expect_error<RoundAborted>([&] { reducer.finish(rank.stream()); }, {"on rank 1"});
    }
    rank.expect_error<UsageError>([&] { reducer.result(7); }, {"no result for t7"});
    mark_all(rank, reducer, 1);
    reducer.finish(rank.stream());
    expect_means(rank, reducer, 1);
  });
}

TEST_CASE("a bad gradient is refused with its name and numbers, and the round goes on") {
  run_everywhere(2, [](Rank& rank) {
    Reducer reducer(rank.communicator(), rank.specs(counts));
    const auto refused = [&](std::size_t t, const Gradient& gradient,
                             const std::vector<std::string>& words) {
      rank.expect_error<UsageError>([&] { reducer.ready(t, gradient); }, words);
    };
    refused(8, rank.gradient({1}), {"tensor 8 is not in the plan", "0 to 7"});
    refused(1, rank.gradient({1, 2}), {"t1 is 2 x fp32", "1001 x fp32"});
    refused(0, rank.gradient({1}, DType::bf16), {"t0 is 1 x bf16", "1 x fp32"});
    refused(0, {nullptr, 1}, {"t0 is a null pointer"});
    mark_all(rank, reducer);
    refused(0, rank.gradient({1}), {"t0 is already in bucket 0"});
    reducer.finish(rank.stream());
    expect_means(rank, reducer);
  });
}

TEST_CASE("ranks with different plans all learn which tensor and rank differ") {
  run_everywhere(3, [](Rank& rank) {
    const bool odd = rank.id() == 2;
    const auto mismatched = [&](const std::vector<TensorSpec>& specs, const Options& options,
                                const std::vector<std::string>& words) {
      rank.expect_error<MismatchError>([&] { Reducer(rank.communicator(), specs, options); },
                                       words);
    };
    mismatched(rank.specs({4, odd ? 6U : 5U}), {}, {"t1 is (5 x fp32", "(6 x fp32", "on rank 2"});
    mismatched(odd ? rank.specs({4, 5, 6}) : rank.specs({4, 5}), {},
               {"t2 is on rank 2 but not on rank 0"});
    mismatched(rank.specs({4, 5}), {.bucket_tensors = odd ? 1 : 2}, {"2 tensors", "1 tensors"});
    mismatched(rank.specs({4, 5}), {.average = !odd}, {"average", "rank 2"});
  });
}

TEST_CASE("an all-gather gives every rank every block") {
  const int ranks = GENERATE(1, 2, 5);
  const std::size_t count = GENERATE(0, 1, 1501);
  run_everywhere(ranks, [&](Rank& rank) {
    Channel channel(rank.group);
    Values mine(ranks * count, -1);
    Values all;
    for (int r = 0; r < ranks; ++r) std::ranges::copy(integers(count, r), std::back_inserter(all));
    std::ranges::copy(integers(count, rank.id()), mine.begin() + std::ptrdiff_t(count) * rank.id());
    void* blocks = rank.gradient(mine).data;
    channel.run({OpKind::allgather, count * 4},
                Arrays::all_gather(blocks, count * 4, channel.members()), rank.device->id(),
                rank.stream());
    rank.expect(rank.read(blocks, all.size()), all);
    channel.all_equal("");  // no rank closes its end while a peer still reads
  });
}

TEST_CASE("texts of any length are gathered") {
  const std::size_t longest = GENERATE(0, 5, 9000);
  const auto text = [&](int r) { return std::string(longest * (r % 3) / 2, char('a' + r)); };
  run_everywhere(5, [&](Rank& rank) {
    const auto all = Channel(rank.group).all_gather(text(rank.id()));
    rank.expect(all == std::vector{text(0), text(1), text(2), text(3), text(4)}, "every text");
  });
}

TEST_CASE("a peer that never arrives is named, and the gradients are handed back") {
  for (const Platform& platform : platforms()) {
    std::latch over(3);
    run(
        platform, 3,
        [&](Rank& rank) {
          Reducer reducer(rank.communicator(), rank.specs(counts));
          if (rank.id() != 1) {
            const auto step = [&] {
              mark_all(rank, reducer);
              reducer.finish(rank.stream());
            };
            // The first to give up may tell the other, whose error is then a PeerError.
            rank.expect_error<Error>(step, {"rank 1 did not arrive within 2 s"});
            rank.expect(rank.releases == std::ssize(counts), "every gradient released");
            rank.expect_error<Error>([&] { reducer.finish(rank.stream()); }, {"did not arrive"});
          }
          over.arrive_and_wait();
        },
        std::chrono::seconds(2));
  }
}

}  // namespace
}  // namespace brigade::test
