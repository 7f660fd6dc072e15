// A group's channels are aborted together, and the group goes on with other members.
#include "bucket/round.h"
#include "support/memory_store.h"
#include "support/rig.h"

namespace brigade::test {
namespace {

Values one_mean(Rank& rank, BucketReducer& reducer, std::size_t count) {
  Round round(reducer);
  for (std::size_t t = 0; t < reducer.tensors().size(); ++t) {
    round.ready(t, rank.gradient(Values(count, 6 * rank.id())));
  }
  const RoundResult result = round.finish([&](DeviceId) { return rank.stream(); });
  return rank.read(result.layout->slot(0).address(), count);
}

std::unique_ptr<BucketReducer> reducer_of(Rank& rank, std::size_t count) {
  std::vector<TensorEntry> entries;
  for (const TensorSpec& spec : rank.specs({count, count, count})) entries.push_back({spec});
  return std::make_unique<BucketReducer>(std::make_shared<Channel>(rank.group), entries,
                                         Options{.bucket_tensors = 2});
}

TEST_CASE("an abort of the group fails each of its channels, and those that open later") {
  run_everywhere(2, [](Rank& rank) {
    Channel first(rank.group);
    Channel second(rank.group);
    first.all_equal("");
    if (rank.id() == 1) {
      return rank.expect_error<PeerError>([&] { second.all_equal(""); }, {"was aborted"});
    }
    rank.group->abort();
    for (Channel* channel : {&first, &second}) {
      rank.expect_error<Error>([&] { channel->all_equal(""); }, {"group \"world\" was aborted"});
    }
  });
}

TEST_CASE("two ranks of three regroup, and go on with their plan") {
  constexpr std::size_t count = 700;
  const int lost = GENERATE(0, 1, 2);
  for (const Platform& platform : platforms()) {
    const auto store = std::make_shared<MemoryStore>();
    run(platform, 3, [&](Rank& rank) {
      Group& group = *rank.group;
      auto reducer = reducer_of(rank, count);
      const auto first_plan = reducer->planner().layout()->contents();
      rank.expect(one_mean(rank, *reducer, count), Values(count, 6));
      if (rank.id() == lost) return;
      rank.expect_error<PeerError>([&] { reducer->channel()->all_equal(""); }, {"rank"});

      const std::string plan = reducer->planner().settled();
      const auto buckets = reducer->planner().layout()->contents();
      rank.expect(buckets != first_plan, "a plan that was learnt");
      reducer.reset();
      group.regroup(rank.id() - (rank.id() > lost ? 1 : 0), {0, 1});
      group.rendezvous = store_rendezvous(store, group.members);
      group.host = group.host.empty() ? "" : cat(rank.id());
      reducer = reducer_of(rank, count);
      reducer->planner().resume(plan);
      rank.expect(group.generation->number == 1, "the next generation");
      rank.expect(reducer->planner().layout()->contents() == buckets, "the same buckets");
      rank.expect(one_mean(rank, *reducer, count), Values(count, 3));
    });
  }
}

}  // namespace
}  // namespace brigade::test
