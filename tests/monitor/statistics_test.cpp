// The monitor's C++ half against float64, on every device.
#include <array>

#include "bucket/round.h"
#include "monitor/round_log.h"
#include "monitor/spikes.h"
#include "monitor/survey.h"
#include "support/rig.h"

namespace brigade::test {
namespace {

using monitor::Survey;
using oracle::kInf;
using oracle::kNan;

constexpr double eps = 1.5;

void expect_statistics(Rank& rank, const Statistics& found, const Values& values) {
  rank.check([=] { oracle::require_statistics(found, values, eps); });
}

TEST_CASE("a reducer gives the statistics of each result and of the rank's own gradient") {
  const std::vector<std::size_t> counts{1001, 0, 17, 2500, 5};
  const auto part = [&](int rank, std::size_t t) {
    Values values = integers(counts[t], static_cast<std::size_t>(rank) * 100 + t);
    if (rank == 2 && t == 3) values[7] = kNan;
    if (rank == 1 && t == 3) values[2400] = -kInf;
    return values;
  };
  run_everywhere(3, [&](Rank& rank) {
    Reducer reducer(rank.communicator(), rank.specs(counts),
                    {.bucket_tensors = 2, .statistics_eps = eps});
    for (int round = 0; round < 2; ++round) {  // the first one ends in a new plan
      for (std::size_t t = 0; t < 4; ++t) reducer.ready(t, rank.gradient(part(rank.id(), t)));
      reducer.finish(rank.stream());
      for (std::size_t t = 0; t < 4; ++t) {
        const GradientStatistics found = reducer.statistics(t);
        expect_statistics(rank, found.local, part(rank.id(), t));
        expect_statistics(rank, found.reduced, mean_over(3, [&](int r) { return part(r, t); }));
      }
      rank.expect(reducer.statistics(4).reduced.count == 0, "no figures for an unused tensor");
    }
  });
}

TEST_CASE("statistics that were not asked for, or not by all ranks, are refused") {
  run_everywhere(2, [](Rank& rank) {
    const auto make = [&](std::optional<double> wanted) {
      return Reducer(rank.communicator(), rank.specs({3}), {.statistics_eps = wanted});
    };
    rank.expect_error<UsageError>([&] { make(-1); }, {"statistics_eps", "-1"});
    rank.expect_error<UsageError>([&] { make({}).statistics(0); }, {"statistics_eps"});
    rank.expect_error<MismatchError>(
        [&] { make(rank.id() == 0 ? std::optional(eps) : std::nullopt); }, {"statistics_eps"});
  });
}

TEST_CASE("a NaN is traced to the rank and the round that it came from, even if it came late") {
  run_everywhere(3, [](Rank& rank) {
    std::vector<TensorEntry> tensors;
    for (const TensorSpec& spec : rank.specs({40, 50, 60})) tensors.push_back({spec});
    BucketReducer reducer(std::make_shared<Channel>(rank.group), tensors, {.statistics_eps = eps});
    monitor::RoundLog log({"t2", "t0", "elsewhere", "t1"});
    const auto run_round = [&](bool all_bad) {
      Round round(reducer);
      for (const std::size_t t : {1, 0, 2}) {
        const bool bad = all_bad || (rank.id() == 1 && t != 0);
        round.ready(t, rank.gradient(Values(tensors[t].count, bad ? kNan : 1)));
      }
      if (rank.id() == 2) round.accumulate(0, rank.gradient(Values(40, kInf)));
      log.add(round.finish([&](DeviceId) { return rank.stream(); }).statistics);
    };
    run_round(false);
    run_round(true);
    const auto rows = log.take();
    rank.expect(rows[0].reduced.nans == 60 && !rows[2].present, "rows go by name");
    rank.expect(rows[1].late == (rank.id() == 2), "a late part is known");
    const auto origin = log.origin().value_or(monitor::RoundLog::Origin{9, 9});
    rank.expect({static_cast<double>(origin.row), static_cast<double>(origin.arrival)},
                std::array<Values, 3>{{{9, 9}, {3, 0}, {1, 1}}}[rank.id()]);
    rank.expect(log.take().empty() && !log.origin(), "a round is taken once");
  });
}

// Through the device's own kernels, and on the host also through the fused pass.
std::vector<Survey::Where> ways(Rank& rank) {
  std::vector<Survey::Where> all{{rank.device, rank.stream()}};
  if (rank.device->id() == DeviceId{}) all.push_back({nullptr, nullptr, 3});
  return all;
}

TEST_CASE("a survey adds up the tensors of a row, and divides the scale out") {
  run_everywhere(1, [](Rank& rank) {
    for (const Survey::Where& where : ways(rank)) {
      Survey survey(3, eps);
      const Values a = integers(where.device ? 5000 : 1'100'000, 1);
      const Values b{4, kNan, -kInf, -8, 0};
      const void* large = rank.gradient(a).data;
      const void* small = rank.gradient(b, DType::bf16).data;
      const std::array<Survey::Values, 3> tensors{{{2, large, DType::fp32, a.size()},
                                                   {2, small, DType::bf16, b.size()},
                                                   {0, small, DType::bf16, b.size()}}};
      survey.add(tensors, 4, where);
      survey.clear(0);
      const auto rows = survey.take_values();
      Values expected = a;
      expected.insert(expected.end(), b.begin(), b.end());
      for (double& value : expected) value /= 4;
      expect_statistics(rank, rows[2], expected);
      expect_statistics(rank, rows[0], {});
      expect_statistics(rank, survey.take_values()[2], {});
    }
  });
}

TEST_CASE("a survey derives updates, ratios, directions and histograms from moments") {
  const DType type = GENERATE(DType::fp32, DType::fp64, DType::fp16, DType::bf16);
  INFO(name_of(type));
  // Every root and quotient is exact, or else not finite.
  constexpr std::size_t count = 2503;
  Values m = integers(count, 1);
  Values gradient = integers(count, 2);
  m[9] = gradient[11] = kNan;
  m[0] = 0;
  std::array<Values, MomentStatistics::kinds> expected;
  std::array<Histogram, 2> histograms{};
  const auto sign = [](double x) { return x == 0 ? 0 : std::copysign(1, x); };
  for (std::size_t i = 0; i < count; ++i) {
    const double v = i % 3 == 0 ? 0 : 64;
    const double root = std::sqrt(v / 0.25);
    const std::array derived{m[i] / 0.5 / (root + 16), m[i] / 0.5 / root};
    const double agrees = sign(m[i]) == sign(gradient[i]) ? 1 : 0;
    const std::array all{m[i], v, derived[0], derived[1],
                         std::isnan(m[i] + gradient[i]) ? kNan : agrees};
    for (std::size_t kind = 0; kind < all.size(); ++kind) expected[kind].push_back(all[kind]);
    for (std::size_t kind = 0; kind < 2; ++kind) {
      if (!std::isfinite(derived[kind])) continue;
      const double bin = std::clamp(std::floor(derived[kind] * 10 + 0.5), -15.0, 15.0) + 15;
      ++histograms[kind][static_cast<std::size_t>(bin)];
    }
  }
  run_everywhere(1, [&](Rank& rank) {
    for (const Survey::Where& where : ways(rank)) {
      Survey survey(2, eps, 4000);
      const std::array<Survey::State, 1> states{
          {{1,
            {rank.gradient(m, type).data, rank.gradient(expected[1], type).data, type,
             rank.gradient(gradient, DType::bf16).data, DType::bf16, count, 0.5, 0.25, 16}}}};
      survey.add(states, where);
      const MomentStatistics found = survey.take_states()[1];
      for (std::size_t kind = 0; kind < expected.size(); ++kind) {
        expect_statistics(rank, found.of[kind], expected[kind]);
      }
      rank.expect(found.updates == histograms[0], "the histogram of updates");
      rank.expect(found.ratios == histograms[1], "the histogram of ratios");
    }
  });
}

TEST_CASE("a running mean outlives NaNs and spikes, and follows a lasting rise") {
  monitor::SpikeDetector detector(1, 10);
  const auto spikes = [&](double value) { return !detector.observe({&value, 1}).empty(); };
  for (const double value : {0.0, 0.0, 0.1, 2.0, 1.0, kNan, 1.0, kInf, 1.0, 9.0}) {
    REQUIRE_FALSE(spikes(value));
  }
  REQUIRE(spikes(1e30));
  REQUIRE_FALSE(spikes(kNan));
  REQUIRE(spikes(100));
  int alerts = 0;
  for (int step = 0; step < 100; ++step) alerts += spikes(1000) ? 1 : 0;
  REQUIRE(alerts > 0);
  REQUIRE(alerts < 10);
}

}  // namespace
}  // namespace brigade::test
