// The cost model, the search, the automatic cuts and saved plans.
#include <filesystem>
#include <fstream>
#include <thread>

#include "bucket/cost.h"
#include "bucket/profile.h"
#include "bucket/saved_plan.h"
#include "support/rig.h"

namespace brigade::test {
namespace {

using Buckets = std::vector<std::vector<std::size_t>>;
const std::vector<std::size_t> counts{3000, 10, 2000, 0, 4000, 5};

void step(Rank& rank, Reducer& reducer, int round, std::chrono::milliseconds gap = {}) {
  const auto part = [&](int r, std::size_t t) { return integers(counts[t], r + 9 * t + round); };
  for (std::size_t t = 0; t < counts.size(); ++t) {
    if (t == 4) std::this_thread::sleep_for(gap);
    reducer.ready(t, rank.gradient(part(rank.id(), t)));
  }
  reducer.finish();
  for (std::size_t t = 0; t < counts.size(); ++t) {
    rank.expect(rank.read(reducer.result(t), counts[t]),
                mean_over(rank.size(), [&](int r) { return part(r, t); }));
  }
}

std::string scratch_file() {
  return std::filesystem::temp_directory_path() / cat("brigade-", std::random_device()());
}

TEST_CASE("a bucket waits for its gradients and for the bucket before it") {
  const std::vector<Load> buckets{{1, 8}, {2, 4}, {20, 2}};
  REQUIRE(predict_step(std::span(buckets).first(2), 2, {0.5, 1}) == 14);
  REQUIRE(predict_step(buckets, 20, {0.5, 1}) == 22.5);
  REQUIRE(predict_step(buckets, 30, {0.5, 1}) == 30);
  REQUIRE(predict_step(buckets, 20, {0.5, 1, false}) == 35.5);
}

TEST_CASE("no other cuts end the step sooner than those that the search finds") {
  std::minstd_rand random(GENERATE(range(1, 30)));
  constexpr std::size_t size = 9;
  std::vector<Load> gradients(size);
  double now = 0;
  for (Load& load : gradients)
    load = {now += static_cast<double>(random() % 100), 20 + random() % 80};
  const TransportCost cost{static_cast<double>(random() % 60),
                           static_cast<double>(random() % 9) / 4};
  const auto time = [&](const std::vector<std::size_t>& ends) {
    return predict_step(merge_loads(gradients, ends), now, cost);
  };
  double best = time({size});
  for (unsigned mask = 0; mask < 1U << (size - 1); ++mask) {
    std::vector<std::size_t> ends;
    for (std::size_t end = 1; end <= size; ++end) {
      if (end == size || (mask >> (end - 1) & 1U) != 0) ends.push_back(end);
    }
    best = std::min(best, time(ends));
  }
  REQUIRE(time(best_cuts(gradients, cost)) == best);
}

TEST_CASE("the search keeps buckets few and of bounded size") {
  std::vector<Load> gradients(100000);
  for (std::size_t i = 0; i < gradients.size(); ++i) gradients[i] = {static_cast<double>(i), 10000};
  REQUIRE(best_cuts(gradients, {0, 1e-9}).size() <= 100);
  for (const Load& bucket : merge_loads(gradients, best_cuts(gradients, {1e-6, 1e-9, false}))) {
    REQUIRE(bucket.bytes <= 30'000'000);
  }
}

TEST_CASE("all ranks switch to the automatic cuts together, and no result is disturbed") {
  for (const Platform& platform : platforms()) {
    std::array<std::string, 3> plans;
    run(platform, 3, [&](Rank& rank) {
      Reducer reducer(rank.communicator(), rank.specs(counts), {.bucket_auto = true});
      for (int round = 0; round < 6; ++round) {
        rank.expect(reducer.plan().estimate.has_value() == (round >= 4), "a choice after round 4");
        step(rank, reducer, round, std::chrono::milliseconds(rank.id() == 0 ? 20 : 0));
      }
      const ReducerPlan plan = reducer.plan();
      rank.expect(plan.estimate->backward >= 0.02, "rank 0's times");
      plans.at(rank.id()) = encode_plan(plan);
    });
    REQUIRE(plans[1] == plans[0]);
    REQUIRE(plans[2] == plans[0]);
  }
}

TEST_CASE("a saved plan gives the same buckets from the first round on") {
  const std::string path = scratch_file();
  run(shm_platform(), 2, [&](Rank& rank) {
    Reducer first(rank.communicator(), rank.specs(counts), {.bucket_tensors = 4});
    step(rank, first, 0);
    first.plan().save(path);
    Reducer second(rank.communicator(), rank.specs(counts), {.plan = ReducerPlan::load(path)});
    for (int round = 0; round < 2; ++round) {
      rank.expect(second.buckets() == Buckets{{0, 1, 2, 3}, {4, 5}}, "the saved buckets");
      step(rank, second, round);
    }
  });
  std::filesystem::remove(path);
}

TEST_CASE("a plan for another model names the first tensor that differs") {
  run(shm_platform(), 2, [](Rank& rank) {
    const auto refused = [&](const ReducerPlan& plan, const std::string& words) {
      rank.expect_error<Error>(
          [&] {
            Reducer(rank.communicator(), rank.specs({1, 2, 3}), {.plan = plan});
          },
          {words});
    };
    const auto plan = [](std::vector<std::vector<ReducerPlan::Tensor>> buckets) {
      return ReducerPlan{std::move(buckets), {}, {}};
    };
    refused(plan({{{"t2", 9}, {"t1", 9}, {"t0", 1}}}), "t1 has 2 elements here but 9 in the plan");
    refused(plan({{{"t0", 1}}}), "t1 is in this model but not in the plan");
    refused(plan({{{"t0", 1}, {"t1", 2}, {"t2", 3}}, {{"x", 1}}}), "x is in the plan but not");
    refused(plan({{{"t0", 1}, {"t0", 1}}}), "lists t0 twice");
    const std::string odd = rank.id() == 0 ? "t1" : "t2";
    const std::string other = rank.id() == 0 ? "t2" : "t1";
    const auto count = [](const std::string& name) { return name == "t1" ? 2UL : 3UL; };
    refused(plan({{{"t0", 1}, {odd, count(odd)}}, {{other, count(other)}}}),
            "the saved plan's bucket for t1 is (0) on rank 0 but (1) on rank 1");
  });
}

TEST_CASE("a recorded profile has the next round's times") {
  const std::string path = scratch_file();
  run(shm_platform(), 1, [&](Rank& rank) {
    Reducer reducer(rank.communicator(), rank.specs(counts));
    reducer.record_profile(path);
    step(rank, reducer, 0, std::chrono::milliseconds(30));
  });
  std::vector<std::string> lines;
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) lines.push_back(line);
  std::filesystem::remove(path);
  REQUIRE(lines.size() == 2 + counts.size());
  REQUIRE(lines[6].starts_with("\"t4\",4000,fp32,0,"));
  const auto time = [&](int line) {
    return std::stod(lines[line].substr(lines[line].rfind(',') + 1));
  };
  REQUIRE(time(6) - time(5) >= 30);
}

TEST_CASE("a profile keeps any name in one cell, and none passes for a comment") {
  std::vector<TensorEntry> tensors(3);
  tensors[0].name = "a\n\"b\"";
  tensors[1].name = "#c";
  const std::string text = encode_profile(tensors, std::vector<double>(3));
  for (const char* cell : {"\n\"a\n\"\"b\"\"\",", "\n\"'#c\",", "\n\"'\","}) {
    REQUIRE(text.find(cell) != std::string::npos);
  }
}

TEST_CASE("a plan's file that is nested too deep, or is a folder, is refused") {
  const auto refusal = [](const std::string& path) -> std::string {
    try {
      ReducerPlan::load(path);
    } catch (const UsageError& error) {
      return error.what();
    }
    return "";
  };
  const std::string path = scratch_file();
  std::ofstream(path) << R"({"format":"brigade plan","version":1,"buckets":[],"others":)"
                      << std::string(100'000, '[') << std::string(100'000, ']') << '}';
  REQUIRE(refusal(path).ends_with("it is nested over 32 deep."));
  std::filesystem::remove(path);
  REQUIRE(refusal(std::filesystem::temp_directory_path()).ends_with("Is a directory."));
}

}  // namespace
}  // namespace brigade::test
