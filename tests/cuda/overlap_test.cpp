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
    std::optional<GpuActivity> activity = GpuActivity{0};
    Overlap overlap([&] { return activity; }, {});
    const auto overlaps = [&](bool with_collective = false) {
      const Gradient gradient = rank.gradient(Values(4, rank.id()));
      const int before = simulation::counts(rank.id()).collectives;
      const auto decision = overlap.decide();
      Round round(reducer, {.hold_gpu_buckets = [&] { return decision.hold; }});
      round.ready(0, gradient);
      const bool launched = simulation::counts(rank.id()).collectives > before;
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
    activity->ordered = false;
    rank.expect(overlaps(), "overlap with no launch order, while nothing else communicates");
    ++*activity->collectives;
    rank.expect(!overlaps(), "a round held after a collective that may still be running");
    activity->reducers = true;
    rank.expect(!overlaps(), "a round held beside another reducer");
    activity->reducers = false;
    rank.expect(overlaps(rank.id() == 1), "overlap again without it");
    rank.expect(!overlaps() && !overlaps(), "every rank holding, once one has seen a collective");
    activity->vouched = true;
    rank.expect(overlaps(), "overlap if the user vouches for the order");
  });
}

TEST_CASE("the ranks find out if a failed backward has skipped a collective") {
  run_everywhere(3, [](Rank& rank) {
    Channel channel(rank.group);
    GpuActivity activity{rank.id(), false, true, true};
    Overlap overlap([&] { return activity; }, {});
    for (const int skipping : {-1, 1}) {
      const auto decision = overlap.decide();
      *activity.collectives += rank.id() == skipping ? 2 : 3;
      rank.expect(overlap.in_step(decision, channel) == (skipping < 0), "in step unless one skips");
    }
  });
}

// Half of the ranks get the two models' gradients the other way round.
TEST_CASE("two reducers deadlock, unless one lets the other go first and NCCL keeps that order") {
  const auto [takes_turns, ordered] =
      GENERATE(table<bool, bool>({{true, true}, {false, true}, {true, false}}));
  const simulation::Troubled troubled({});
  std::atomic<int> stuck = 0;
  run_everywhere(
      8,
      [&, takes_turns = takes_turns](Rank& rank) {
        rank.group->members.log = {};
        auto first = make_gpu_reducer(rank, {4});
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
      takes_turns && ordered ? 60s : 4s);
  CHECK((stuck == 0) == (takes_turns && ordered));
}

}  // namespace
}  // namespace brigade::test
