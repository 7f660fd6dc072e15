// How a round ends when it does not end well, and what leases cost.
#include "bucket/round.h"

#include <sys/mman.h>
#include <unistd.h>

#include "support/rig.h"

namespace brigade::test {
namespace {

const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
const Readers on_host = [](DeviceId) { return nullptr; };

BucketReducer make_reducer(Rank& rank, const std::vector<std::size_t>& counts,
                           const Options& options = {}) {
  std::vector<TensorEntry> entries;
  for (const auto& spec : rank.specs(counts)) entries.push_back({spec});
  return {std::make_shared<Channel>(rank.group), entries, options};
}

// Of a page that is mapped.
bool is_resident(std::byte* address) {
  unsigned char state = 0;
  return mincore(address, 1, &state) == 0 && (state & 1U) != 0;
}

TEST_CASE("a round that is destroyed early hands back every part, and breaks its channel") {
  run(shm_platform(), 1, [](Rank& rank) {
    auto reducer = make_reducer(rank, {4, 4});
    {
      Round round(reducer);
      round.ready(1, rank.gradient(Values(4, 1)));
      round.accumulate(1, rank.gradient(Values(4, 2)));  // late
      rank.expect(rank.releases == 0, "both parts still held");
    }
    rank.expect(rank.releases == 2, "both parts released");
    rank.expect_error<Error>([&] { Round(reducer).finish(on_host); }, {"middle of a round"});
  });
}

TEST_CASE("the buckets follow the order of the first round that no rank abandoned") {
  run(shm_platform(), 2, [](Rank& rank) {
    Reducer reducer(rank.communicator(), rank.specs({4, 4, 4}), {.bucket_tensors = 1});
    const auto give = [&](std::initializer_list<std::size_t> order) {
      for (const std::size_t tensor : order) reducer.ready(tensor, rank.gradient(Values(4, 1)));
    };
    give({1});
    reducer.abandon();
    give({0, 2, 1});
    reducer.finish();
    const std::vector<std::vector<std::size_t>> expected{{0}, {2}, {1}};
    rank.expect(reducer.buckets() == expected, "the second round's order");
  });
}

TEST_CASE("once the reducer is gone, only the pages of the leases that remain are kept") {
  const Platform platform = GENERATE(shm_platform(), network_platform());
  run(platform, 1, [](Rank& rank) {
    std::array<Lease, 2> leases;
    std::array<std::byte*, 3> slots{};
    {
      const std::size_t count = page / sizeof(float);
      auto reducer = make_reducer(rank, {count, count, count});
      Round round(reducer);
      for (const std::size_t t : {2, 1, 0}) round.ready(t, rank.gradient(Values(count, 1)));
      const RoundResult result = round.finish(on_host);
      for (const std::size_t t : {0, 1, 2}) slots.at(t) = result.layout->slot(t).address();
      for (const std::size_t t : {0, 1}) leases.at(t) = result.layout->slot(t).lease();
    }
    rank.expect(is_resident(slots[0]) && is_resident(slots[1]), "the leased pages kept");
    rank.expect(!is_resident(slots[2]), "the page with no lease freed");
    leases[1].reset();
    rank.expect(!is_resident(slots[1]), "a page freed as its lease ends");
    rank.expect(rank.read(slots[0], 4), Values(4, 1));
  });
}

}  // namespace
}  // namespace brigade::test
