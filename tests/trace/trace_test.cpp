#include <latch>
#include <thread>

#include "support/rig.h"
#include "trace/deadlock.h"
#include "trace/diagnosis.h"
#include "trace/trouble.h"
#include "transport/channel.h"

namespace brigade::test {
namespace {

using namespace std::chrono_literals;
using namespace trace;  // NOLINT(google-build-using-namespace)

// The states of a job in which every rank is alive and idle, until a test says otherwise.
struct Job {
  explicit Job(int size) : states(size) {
    for (int rank = 0; rank < size; ++rank) states[rank] = {rank, "n1", 100 + rank};
  }

  // `rank` has waited 60 s in allreduce #7 of a group.
  OpLogState& waits(int rank, const std::string& group, const std::vector<int>& members) {
    return states[rank].lanes.emplace_back(
        OpLogState{.key = group,
                   .group = group,
                   .carrier = "mpi",
                   .ranks = runs_of(members),
                   .queued = 8,
                   .started = 8,
                   .head = OpRecord{0, 7, "allreduce", 4, "fp32"},
                   .waited = 60});
  }

  std::string text() const { return diagnose(states).text; }
  std::vector<int> culprits() const { return diagnose(states).culprits; }

  std::vector<RankState> states;
};

bool contains(const std::string& text, const std::string& part) {
  return text.find(part) != std::string::npos;
}

TEST_CASE("a late rank is named, with the gradient that it lacks") {
  Job job(8);
  for (const int rank : {0, 1, 2, 3, 4, 6, 7}) job.waits(rank, "world", first_ranks(8));
  job.states[5].rounds = {{103, true, 3, {"encoder.4.mlp.weight"}, 1}};
  CHECK(job.text() ==
        "allreduce #7 of group \"world\" (ranks 0-7) has waited 60 s for rank 5.\n"
        "rank 5 (host n1, pid 105) is alive, in backward of step 103. Its bucket 3 still lacks "
        "encoder.4.mlp.weight.");
}

TEST_CASE("dead, frozen and silent ranks are told apart, by what their neighbours saw") {
  Job job(4);
  job.waits(0, "world", first_ranks(4));
  for (const int rank : {1, 2, 3}) job.states[rank].fate = Fate::silent;
  job.states[0].sightings = {{1, 101, Fate::dead}, {2, 102, Fate::frozen}};
  CHECK(contains(job.text(), "rank 1 (host n1, pid 101) has died."));
  CHECK(contains(job.text(), "rank 2 (host n1, pid 102) is frozen"));
  CHECK(contains(job.text(), "rank 3 (host n1, pid 103) is not answering"));
}

TEST_CASE("a rank with no state is blamed only if no other is known to be late") {
  Job job(3);
  job.waits(0, "world", first_ranks(3));
  job.states.pop_back();
  CHECK(job.culprits() == std::vector{1});
  job.waits(1, "world", first_ranks(3));
  CHECK(job.culprits() == std::vector{2});
}

TEST_CASE("a chain of waits is followed across groups to its root, in a few lines") {
  const int size = GENERATE(3, 4096);
  Job job(size);
  for (int rank = 0; rank + 1 < size; ++rank) {
    job.waits(rank, cat("g", rank), {rank, rank + 1}).waited = rank == 0 ? 60 : 1;
  }
  const Verdict verdict = diagnose(job.states);
  CHECK(verdict.culprits == std::vector{size - 1});
  CHECK(contains(verdict.text, cat("is busy in allreduce #7 of group \"g", size - 2, "\".")));
  CHECK(verdict.text.ends_with(cat("These waits lead back to rank ", size - 1, ".")));
  CHECK(verdict.text.size() < 2000);
}

TEST_CASE("ranks that wait for each other are a deadlock") {
  Job job(2);
  job.waits(0, "a", {0, 1});
  job.waits(1, "b", {0, 1});
  CHECK(job.culprits().empty());
  CHECK(contains(job.text(), "a deadlock of ranks 0-1"));
}

TEST_CASE("when all have come, the calls or the network are at fault") {
  Job job(2);
  job.waits(0, "world", {0, 1});
  OpLogState& other = job.waits(1, "world", {0, 1});
  CHECK(contains(job.text(), "not getting through mpi"));
  other.head->count = 5;
  CHECK(contains(job.text(), "(4 x fp32), but rank 1 is in allreduce #7 (5 x fp32)"));
}

TEST_CASE("a healthy group's passing task is no part of a verdict") {
  Job job(4);
  CHECK(job.text().empty());
  job.waits(0, "stuck", {0, 1});
  job.waits(2, "healthy", {2, 3}).waited = 0.05;
  CHECK(job.culprits() == std::vector{1});
}

TEST_CASE("a rank that exits has deserted only the tasks that it never queued") {
  RankState state{.fate = Fate::exited, .lanes = {{.key = "k", .queued = 8}}};
  CHECK_FALSE(has_deserted(state, "k", 7));
  CHECK(has_deserted(state, "k", 8));
  state.fate = Fate::frozen;
  CHECK_FALSE(has_deserted(state, "k", 8));
}

TEST_CASE("a state survives its encoding, at a size that does not grow with the job") {
  const std::vector ranks{0, 1, 2, 9, 7, 5, 20};
  CHECK(ranks_in(runs_of(ranks)) == ranks);
  Job job(1);
  job.waits(0, "a \"b\"\n", first_ranks(4096));
  const std::string line = encode(job.states[0]);
  CHECK(encode(decode(line)) == line);
  CHECK(line.size() < 1000);
  CHECK_THROWS_AS(decode(line.substr(0, 100)), UsageError);
}

TEST_CASE("the ring keeps the latest tasks, and every pending one") {
  Ring ring;
  ring.add(1, 0, 0, {"recv"});
  for (std::uint64_t i = 0; i < 3 * Ring::capacity; ++i) {
    ring.end(ring.add(2, i, 5, {"allreduce", 9, "fp32", 3}), Outcome::completed, Clock::now());
  }
  const auto tasks = ring.tasks(false);
  REQUIRE(tasks.size() == Ring::capacity);
  CHECK((tasks.front().operation == "recv" && tasks.front().outcome == Outcome::pending));
  const OpRecord& last = tasks.back();
  CHECK(describe_call(last.operation, last.sequence, last.count, last.detail) ==
        cat("allreduce #", 3 * Ring::capacity - 1, " (9 x fp32)"));
  CHECK((last.bucket == 3 && last.step == 5 && last.ended >= last.queued));
  ring.abort_all_of(1);
  CHECK(ring.tasks(false).front().outcome == Outcome::aborted);
}

TEST_CASE("a record is never read half written") {
  Ring ring;
  const auto write = [&](const std::stop_token& stop, int op_log) {
    for (std::uint64_t i = 0; !stop.stop_requested(); ++i) {
      ring.end(ring.add(op_log, i, 0, {"x", i + op_log}), Outcome::completed, Clock::now());
    }
  };
  const std::jthread first(write, 1);
  const std::jthread second(write, 2);
  int torn = 0;
  for (std::size_t seen = 0; seen < 10 * Ring::capacity;) {
    for (const OpRecord& task : ring.tasks(false)) {
      torn += task.count != task.sequence + task.lane ? 1 : 0;
      ++seen;
    }
  }
  CHECK(torn == 0);
}

TEST_CASE("a task that nobody waits for has a deadline too") {
  std::latch over(1);
  run(
      shm_platform(), 2,
      [&](Rank& rank) {
        rank.group->members.log = {};
        Channel channel(rank.group);
        if (rank.id() == 1) return over.wait();
        std::array<std::uint8_t, 1> flags{};
        const EventPtr event =
            channel.host().run({OpKind::allreduce_or, flags.size()}, Arrays::bitwise_or(flags));
        rank.expect_error<TimeoutError>(
            [&] {
              for (int i = 0; i < 3000 && !event->done(); ++i) std::this_thread::sleep_for(10ms);
            },
            {"agreement #0 of group", "is alive, outside any collective"});
        over.count_down();
      },
      1s);
}

TEST_CASE("a deadlock is certain only if all that its ranks have pending is stuck") {
  std::vector<Standstill> job(3);
  const auto has = [&](int rank, const std::string& key, const std::vector<int>& members,
                       std::uint64_t queued, std::uint64_t ended) -> OpLogState& {
    RankState& state = job[rank].state;
    state.rank = rank;
    const int id = static_cast<int>(state.lanes.size());
    job[rank].ended[id] = ended;
    return state.lanes.emplace_back(
        OpLogState{.id = id, .key = key, .ranks = runs_of(members), .queued = queued});
  };
  const auto found = [&] {
    std::vector<Standstill> posted;
    for (const Standstill& rank : job) posted.push_back(decode<Standstill>(encode(rank)));
    std::vector<int> ranks;
    for (const Standstill& rank : deadlocked(posted)) ranks.push_back(rank.state.rank);
    return ranks;
  };
  has(0, "a", {0, 1, 3}, 8, 7);
  has(1, "a", {0, 1, 3}, 7, 7);
  has(1, "b", {0, 1}, 1, 0);
  has(2, "c", {1, 2}, 1, 0);
  CHECK(found() == std::vector{0, 1, 2});

  SECTION("an operation that all have queued may still end") {
    has(0, "gpu", {0, 1}, 5, 4);
    has(1, "gpu", {0, 1}, 5, 4);
    CHECK(found().empty());
  }
  SECTION("so may one that lacks only a rank that is at work") {
    has(2, "d", {2, 3}, 1, 0);
    CHECK(found() == std::vector{0, 1});
    has(1, "e", {1, 2}, 1, 0);
    CHECK(found().empty());
  }
  SECTION("a receive from any rank may be met") {
    has(0, "any", {0}, 1, 0).pair = true;
    CHECK(found().empty());
  }
}

TEST_CASE("a listener hears of a fault before it is thrown") {
  std::atomic<int> heard{0};
  const TroubleListener listener([&](const Trouble& trouble) {
    if (trouble.kind == "error" && contains(trouble.text, "out of step")) ++heard;
  });
  run(shm_platform(), 2, [&](Rank& rank) {
    Channel channel(rank.group);
    std::vector<std::uint8_t> flags(1 + rank.id());
    rank.expect_error<MismatchError>([&] { channel.allreduce_or<std::uint8_t>(flags); },
                                     {"out of step"});
    if (heard == 0) throw std::logic_error("no listener was told");
  });
  CHECK(heard == 2);
}

}  // namespace
}  // namespace brigade::test
