// When a GPU's buckets may leave during backward, beside other communicators.
#include "bucket/overlap.h"

#include <optional>

#include "cuda/support.h"

namespace brigade::test {
namespace {

using namespace std::chrono_literals;

TEST_CASE("held launches wait for the close, whether or not the peers hold theirs") {
  run_everywhere(2, [](Rank& rank) {
    auto reducer = make_gpu_reducer(rank, {4, 4}, {.bucket_tensors = 1});
    Round round(reducer, {.hold_gpu_buckets = [&] { return rank.id() == 0; }});
    const std::array gradients{rank.gradient(Values(4, rank.id())), rank.gradient(Values(4, 3))};
    const int before = simulation::counts(rank.id()).collectives;
    round.ready(1, gradients[1]);
    round.ready(0, gradients[0]);
    rank.expect(simulation::counts(rank.id()).collectives == before + 2 * rank.id(),
                "launches only if not held");
    if (rank.id() == 0) {
      rank.expect_error<UsageError>([&] { round.wait(1, own_stream(rank)); }, {"0 is held"});
    }
    const RoundResult result = round.finish(own_stream(rank));
    rank.expect(rank.read(result.layout->slot(0).address(), 4), Values(4, 0.5));
  });
}

TEST_CASE("buckets leave during backward only where no other collective can come between") {
  run_everywhere(2, [](Rank& rank) {
    auto reducer = make_gpu_reducer(rank, {4});
    CollectiveCounts counts;
    Overlap overlap([&] { return counts; }, {});
    const auto overlaps = [&](bool with_collective = false, bool vouched = false) {
      const Gradient gradient = rank.gradient(Values(4, rank.id()));
      const int before = simulation::counts(rank.id()).collectives;
      const auto decision = overlap.decide(vouched);
      const bool hold = decision.launch == Overlap::Decision::Launch::at_the_close;
      Round round(reducer, {.hold_gpu_buckets = [&] { return hold; }});
      round.ready(0, gradient);
      const bool launched = simulation::counts(rank.id()).collectives > before;
      if (with_collective) ++counts["world"];
      if (overlap.saw_collectives(decision)) round.flags().set(RoundFlag::other_collectives);
      round.flush();
      round.fence(own_stream(rank));
      rank.expect(rank.read(reducer.slot(0).address(), 4), Values(4, 0.5));
      overlap.learn(round.finish(own_stream(rank)).flags.has(RoundFlag::other_collectives));
      return launched;
    };
    rank.expect(!overlaps(), "the first round held");
    ++counts["world"];
    rank.expect(overlaps(), "overlap, since collectives between rounds do not count");
    rank.expect(overlaps(rank.id() == 1), "overlap until a rank has seen a collective");
    rank.expect(!overlaps() && !overlaps(), "every rank holding, once one has seen a collective");
    rank.expect(overlaps(true, true), "overlap if the user vouches for the order");
  });
}

TEST_CASE("gradients that miss an early launch are reduced at the close, and measured") {
  run_everywhere(3, [](Rank& rank) {
    auto reducer = make_gpu_reducer(rank, {4, 4, 4}, {.bucket_tensors = 1});
    Round round(reducer, {.eps = 0.5});
    for (int tensor = 2; tensor >= 0; --tensor) {
      if (tensor == rank.id() && tensor > 0) round.launch_early();
      round.ready(tensor, rank.gradient(Values(4, 3 * (tensor + rank.id() + 1))));
    }
    const RoundResult result = round.finish(own_stream(rank));
    result.statistics.wait();
    for (int tensor = 0; tensor < 3; ++tensor) {
      rank.expect(rank.read(result.layout->slot(tensor).address(), 4), Values(4, 3 * (tensor + 2)));
      const Statistics own = result.statistics.entries[tensor].whole_local();
      rank.expect(own.count == 4 && own.zeros == 0 && own.sum == 12 * (tensor + rank.id() + 1),
                  "the figures of the rank's own gradient");
    }
    rank.expect(rank.releases == 3, "every gradient released");
  });
}

TEST_CASE("the ranks find out if a failed backward has skipped a collective of any group") {
  run_everywhere(3, [](Rank& rank) {
    Channel channel(rank.group);
    CollectiveCounts counts{{"world", rank.id()}};
    const Overlap overlap([&] { return counts; }, {});
    const std::vector<std::string> groups{"world", rank.id() < 2 ? "pair" : "alone"};
    for (const int skipping : {-1, 0, 1}) {
      const CollectiveCounts at_start = counts;
      counts["world"] += skipping == 0 && rank.id() == 0 ? 2 : 3;
      if (skipping != 1 || rank.id() != 1) counts[groups[1]] += rank.id() < 2 ? 1 : 5;
      rank.expect(overlap.in_step(at_start, groups, channel) == (skipping < 0),
                  "in step unless one skips");
    }
  });
}

// Half of the ranks get the two models' gradients the other way round.
TEST_CASE(
    "two reducers deadlock, unless one lets the other go first and the GPUs keep that order") {
  const auto [takes_turns, ordered] =
      GENERATE(table<bool, bool>({{true, true}, {false, true}, {true, false}}));
  const simulation::Troubled troubled({.collectives = simulation::Collectives::in_any_order});
  const simulation::Reports reports;
  std::atomic<int> stuck = 0;
  run_everywhere(
      8,
      [&, takes_turns = takes_turns, ordered = ordered](Rank& rank) {
        rank.group->members.log = {};
        auto first = make_gpu_reducer(rank, {4});
        if (!ordered) rank.group->launch_order = std::make_shared<LaunchOrder>();
        auto second = make_gpu_reducer(rank, {4});
        const std::array data{rank.gradient(Values(4, rank.id())).data,
                              rank.gradient(Values(4, 2)).data};
        try {
          for (int step = 0; step < 20; ++step) {
            const auto busy = simulation::occupy(static_cast<cudaStream_t>(rank.stream()));
            Round leading(first);
            Round following(second, {.hold_gpu_buckets = [&] {
                              return takes_turns && !leading.has_launched_all();
                            }});
            const std::array rounds{&leading, &following};
            for (const int which : {rank.id() % 2, 1 - rank.id() % 2}) {
              rounds.at(which)->ready(0, {data.at(which), 4, DType::fp32, rank.stream()});
            }
            for (Round* round : rounds) round->flush();
            for (Round* round : rounds) round->finish(own_stream(rank));
          }
          const Values mean = rank.read(first.slot(0).address(), 4);
          if (std::isnan(mean[0]))
            ++stuck;
          else
            rank.expect(mean, Values(4, 3.5));
        } catch (const Error&) {
          ++stuck;
        }
      },
      takes_turns && ordered ? 60s : 3s);
  CHECK((stuck == 0) == (takes_turns && ordered));
  CHECK(
      (stuck == 0 ? reports.text().empty() : reports.text().find("deadlock") != std::string::npos));
}

}  // namespace
}  // namespace brigade::test
