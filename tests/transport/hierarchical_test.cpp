// What is particular to a group on several hosts. The reducer's own cases run there too.
#include "support/rig.h"
#include "support/thread_network.h"
#include "transport/channel.h"
#include "transport/shm/placement.h"

namespace brigade::test {
namespace {

void run_on(const std::string& hosts, const std::function<void(Rank&)>& body,
            Timeout timeout = std::chrono::seconds(60)) {
  run(hosts_platform(hosts), static_cast<int>(hosts.size()), body, timeout);
}

Values averaged(Rank& rank, const Values& mine, DType type, const Options& options = {}) {
  Reducer reducer(rank.communicator(), rank.specs({mine.size()}, type), options);
  reducer.ready(0, rank.gradient(mine, type));
  reducer.finish();
  return rank.read(reducer.result(0), mine.size(), type);
}

TEST_CASE("hosts may hold different numbers of ranks, in any order") {
  const std::string hosts = GENERATE("abb", "aba", "abab", "abba", "abbb", "cabcabca", "abcdb");
  const std::size_t count = GENERATE(1, 77, 20001);
  run_on(hosts, [&](Rank& rank) {
    const auto part = [&](int r) { return integers(count, r); };
    rank.expect(averaged(rank, part(rank.id()), DType::fp32), mean_over(rank.size(), part));
  });
}

TEST_CASE("any rank can broadcast across hosts, and many flags are agreed on") {
  const Platform platform = GENERATE(hosts_platform("abbab"), network_platform());
  run(platform, 5, [](Rank& rank) {
    Channel channel(rank.group);
    const auto text = [](int r) { return std::string(700 * r, static_cast<char>('a' + r)); };
    const auto all = channel.all_gather(text(rank.id()));
    for (int r = 0; r < 5; ++r) rank.expect(all[r] == text(r), cat("the text of rank ", r));

    std::vector<std::uint8_t> flags(1003);
    std::vector<std::uint8_t> expected(flags.size());
    for (std::size_t i = 0; i < flags.size(); ++i) {
      expected[i] = i % 32;
      flags[i] = expected[i] & (1 << rank.id());
    }
    channel.allreduce_or<std::uint8_t>(flags);
    rank.expect(flags == expected, "the OR of the flags");
  });
}

TEST_CASE("the transport follows from where the ranks are") {
  const auto [hosts, name] = GENERATE(table<std::string, std::string>(
      {{"aaa", "shm, "}, {"aba", "shm within 2 hosts and threads between"}, {"abc", "threads"}}));
  run_on(hosts, [name = name](Rank& rank) {
    rank.group->environment.transport = TransportChoice::automatic;
    rank.expect(Channel(rank.group).host().name().starts_with(name), name);
  });
}

TEST_CASE("a forced transport that does not fit the hosts is an error") {
  run_on("aaa", [](Rank& rank) {
    rank.expect_error<UsageError>([&] { Channel{rank.group}; }, {"needs several hosts"});
  });
  run_on("aab", [](Rank& rank) {
    rank.group->environment.transport = TransportChoice::shm;
    rank.expect_error<UsageError>([&] { Channel{rank.group}; }, {"rank 2 is on another, b"});
  });
}

TEST_CASE("a 16-bit wire halves the traffic, and more ranks on a host add none") {
  const auto traffic = [](const std::string& hosts, const Options& options) {
    const auto post = std::make_shared<PostOffice>();
    run(hosts_platform(hosts, post), static_cast<int>(hosts.size()), [&](Rank& rank) {
      rank.group->chunk_bytes = rank.group->scratch_bytes = 1 << 17;
      rank.expect(averaged(rank, Values(1 << 18, 3), DType::fp32, options) == Values(1 << 18, 3),
                  "the mean");
    });
    return static_cast<double>(post->bytes);
  };
  const double plain = traffic("aabb", {});
  REQUIRE(std::abs(traffic("aabb", {.wire_dtype = DType::bf16}) / plain - 0.5) < 0.02);
  REQUIRE(std::abs(traffic("aaabbb", {}) / plain - 1) < 0.02);
}

TEST_CASE("a host's sum does not overflow an fp16 wire") {
  run_on("abbbb", [](Rank& rank) {
    const Values mine(300, rank.id() == 0 ? 20000 : 40000);
    rank.expect(averaged(rank, mine, DType::fp32, {.wire_dtype = DType::fp16}), Values(300, 36000));
    rank.expect(averaged(rank, mine, DType::fp16, {.accumulate = Accumulate::native}),
                Values(300, 36000));
  });
}

TEST_CASE("across hosts the bits depend on neither the rank nor the size of the chunks") {
  const auto part = [](int r) { return oracle::sample(DType::fp32, 3000, r); };
  const auto sum = [](const std::vector<Values>& parts, int divisor) {
    return oracle::mean(parts, DType::fp32, DType::fp32, divisor);
  };
  const Values expected = sum({sum({part(0), part(2)}, 1), sum({part(1), part(3)}, 1)}, 4);
  const std::size_t chunk = GENERATE(64, 1 << 17);
  run_on("abab", [&](Rank& rank) {
    rank.group->chunk_bytes = chunk;
    rank.expect(averaged(rank, part(rank.id()), DType::fp32), expected);
  });
}

TEST_CASE("a fault within one host reaches the other without a timeout") {
  run_on("abb", [](Rank& rank) {
    Channel channel(rank.group);
    std::vector<std::uint8_t> flags(rank.id() == 2 ? 5 : 4);
    rank.expect_error<MismatchError>([&] { channel.allreduce_or<std::uint8_t>(flags); },
                                     {"rank 2 is in agreement #0 (5"});
  });
  run_on("aabb", [](Rank& rank) {
    Channel channel(rank.group);
    if (rank.id() == 3) return;
    // Rank 1 hears nothing from its rail, and learns of it through rank 0.
    rank.expect_error<PeerError>([&] { channel.all_equal(""); }, {"rank 3 has closed it"});
  });
}

std::vector<std::string> peers(int ranks, const std::function<int(int)>& host_of) {
  std::vector<std::string> texts(ranks);
  for (int r = 0; r < ranks; ++r) {
    texts[r] =
        shm::PeerInfo{"auto", cat(1000 + host_of(r)), "boot", "0 1", "address", "7", "m"}.encode();
  }
  return texts;
}

TEST_CASE("what a rank is told at the start does not grow with the job") {
  const bool in_turn = GENERATE(false, true);
  const auto answer = [&](int ranks) {
    const auto host_of = [&](int r) { return in_turn ? r % (ranks / 8) : r / 8; };
    return shm::place_ranks({.global_ranks = first_ranks(ranks)}, peers(ranks, host_of)).back();
  };
  REQUIRE(answer(4096).size() < answer(16).size() + 32);
  const auto placement = shm::Placement::decode(answer(4096));
  REQUIRE(placement.rails == 8);
  REQUIRE(placement.rail.size() == 512);
  REQUIRE(placement.rail.front() == (in_turn ? 3584 : 7));
  REQUIRE(placement.rail.back() == 4095);
}

TEST_CASE("ranks with one host name that cannot hand over memory are different hosts") {
  auto texts = peers(3, [](int) { return 0; });
  auto odd = shm::PeerInfo::decode(texts[1]);
  odd.enclosure = "0 2";
  texts[1] = odd.encode();
  const auto placement =
      shm::Placement::decode(shm::place_ranks({.global_ranks = first_ranks(3)}, texts)[0]);
  REQUIRE(placement.neighbours == std::vector{0, 2});
  REQUIRE(placement.division.starts_with("rank 0 and rank 1 differ"));
}

}  // namespace
}  // namespace brigade::test
