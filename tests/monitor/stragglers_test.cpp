// The search for stragglers, on made-up laps.
#include "monitor/stragglers.h"

#include <functional>
#include <random>

#include "support/catch.h"

namespace brigade::test {
namespace {

using monitor::Lap;

struct Found {
  monitor::Stragglers stragglers;
  double seconds = 0;  // since the start
};

// `own` gives the seconds that a rank works before backward and in it, at a step.
using Own = std::function<std::pair<double, double>(int rank, int step)>;
std::vector<Found> play(int ranks, int steps, const Own& own) {
  monitor::StragglerDetector detector(ranks);
  std::vector<Found> found;
  std::vector<Lap> laps(ranks);
  double seconds = 0;
  for (int step = 0; step < steps; ++step) {
    float longest = 0;
    for (int rank = 0; rank < ranks; ++rank) {
      const auto [before, backward] = own(rank, step);
      laps[rank] = {static_cast<float>(before), static_cast<float>(backward)};
      longest = std::max(longest, laps[rank].own());
    }
    for (Lap& lap : laps) lap.in_round = longest - lap.own();
    seconds += longest;
    for (const auto& stragglers : detector.add(laps)) found.push_back({stragglers, seconds});
  }
  return found;
}

TEST_CASE("a straggler is named once, after some seconds, with its phase and its share") {
  const auto found = play(4, 2000, [](int rank, int) {
    return std::pair(rank == 2 ? 0.06 : 0.04, rank == 1 ? 0.09 : 0.06);
  });
  REQUIRE(found.size() == 2);
  CHECK((found[0].seconds > 3 && found[0].seconds < 5));
  CHECK(found[0].stragglers.ranks == std::vector{2});
  CHECK(found[1].stragglers.describe("rank 1") ==
        "rank 1 keeps the others waiting, by 30 ms of each step's 130 ms. That is 100% of all "
        "waiting. It is late in backward: look for a slow or shared device, or larger inputs.");
}

TEST_CASE("a lead of less than a tenth of the step is no straggler") {
  const auto lead = [](double by) {
    return play(2, 1000, [=](int rank, int) { return std::pair(0.05 + by * rank, 0.05); }).size();
  };
  CHECK(lead(0.010) == 0);
  CHECK(lead(0.012) == 1);
}

TEST_CASE("a slow half of the ranks is named together") {
  const auto found =
      play(16, 500, [](int rank, int) { return std::pair(0.05, rank < 8 ? 0.05 : 0.08); });
  REQUIRE(found.size() == 1);
  CHECK(found[0].stragglers.ranks == std::vector{8, 9, 10, 11, 12, 13, 14, 15});
}

TEST_CASE("a loader that stalls every few steps is found, beside a rank that saves") {
  const int period = GENERATE(4, 8);
  const auto found = play(3, 5000, [=](int rank, int step) {
    const double saving = rank == 0 && step % 50 == 0 ? 10 : 0;
    return std::pair(0.02 + saving + (rank == 1 && step % period == 0 ? 0.8 : 0), 0.05);
  });
  REQUIRE(found.size() == 1);
  CHECK(found[0].stragglers.ranks == std::vector{1});
}

TEST_CASE("jitter, checkpoints and one slow stretch of a few steps name nobody") {
  std::mt19937 random(1);
  const double step_seconds = GENERATE(0.002, 0.1, 2.0);
  const int ranks = GENERATE(2, 32);
  const auto spread = GENERATE(0.1, 0.5);
  std::lognormal_distribution jitter(0.0, spread);
  const auto found = play(ranks, 5000, [&](int rank, int step) {
    const bool saves = rank == 0 && step % 10 == 0;
    const bool stalls = rank == 1 && step >= 1000 && step < 1008;
    return std::pair(step_seconds * (jitter(random) + (saves || stalls ? 30 : 0)), 0.0);
  });
  CAPTURE(step_seconds, ranks, spread);
  CHECK(found.empty());
}

}  // namespace
}  // namespace brigade::test
