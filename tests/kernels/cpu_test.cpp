#include <hwy/targets.h>

#include <functional>
#include <set>
#include <string>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/update.h"
#include "kernels/oracle.h"

namespace brigade::oracle {
namespace {

using enum DType;

constexpr double kEps = 0.01;
// Around a vector, a step and a block of each instruction set.
constexpr std::size_t kCounts[] = {0, 1, 15, 16, 33, 64, 257, 512, 1101};

// Runs `test` with each instruction set that is both compiled and present, best first.
void on_every_instruction_set(const std::function<void()>& test) {
  struct Restore {
    ~Restore() { hwy::SetSupportedTargetsForTest(0); }
  } const restore;
  std::set<std::string> seen;
  for (std::int64_t targets = hwy::SupportedTargets(); targets != 0; targets &= targets - 1) {
    hwy::SetSupportedTargetsForTest(targets);
    const std::string instruction_set = cpu::instruction_set();
    CAPTURE(instruction_set);
    if (seen.insert(instruction_set).second) test();
  }
}

void check_pack(const Values& values, DType from, DType to, double divisor, std::size_t shift) {
  CAPTURE(name_of(from), name_of(to), values.size(), divisor, shift);
  const Values expected = mean({values}, from, to, divisor);
  Array source(from, values, shift);
  on_every_instruction_set([&] {
    Array destination(to, Values(values.size()), 3 * shift);
    Statistics before;
    Statistics after;
    cpu::pack({source.data(),
               from,
               destination.data(),
               to,
               values.size(),
               divisor,
               {&before, kEps},
               {&after, 2 * kEps}});
    require_same(destination.values(), expected);
    require_statistics(before, values, kEps);
    require_statistics(after, expected, 2 * kEps);
  });
}

// Everything that an update writes, with the arrays in the order of Update's fields.
std::vector<Values> updated(Update job, std::size_t piece, MomentStatistics* figures) {
  const DType real = job.type == fp64 ? fp64 : fp32;
  const bool has_master = size_of(job.type) < size_of(job.state_type);
  Values squares = sample(job.state_type, job.count, 3, true);
  for (double& x : squares) x = std::abs(x);
  Values masters = sample(real, job.count, 4);
  Values values = masters;  // most masters round to their weights
  for (std::size_t i = 0; i < job.count; i += 5) values[i] = 1;
  std::array arrays{Array(job.type, values, 1),
                    Array(job.gradient_type, sample(job.gradient_type, job.count, 1, true)),
                    Array(job.state_type, sample(job.state_type, job.count, 2), 3),
                    Array(job.state_type, squares),
                    Array(job.state_type, Values(job.count, 0.3)),
                    Array(real, masters),
                    Array(job.type, Values(job.count))};
  const bool adam = job.formula == Formula::adam;
  job.weights = arrays[0].data();
  job.gradient = arrays[1].data();
  job.first = arrays[2].data();
  job.second = job.formula != Formula::sgd ? arrays[3].data() : nullptr;
  job.largest = adam && job.type != fp32 ? arrays[4].data() : nullptr;
  job.master = has_master ? arrays[5].data() : nullptr;
  for (std::size_t at = 0; at < job.count; at += piece) {
    Update part = job.part(at, std::min(piece, job.count - at));
    part.copy = arrays[6].data(at);
    cpu::update(part, figures, kEps);
  }
  std::vector<Values> results;
  for (const Array& array : arrays) results.push_back(array.values());
  return results;
}

TEST_CASE("an update and its figures are the same in vectors as one element at a time") {
  const auto types = GENERATE(std::array{fp32, fp32, fp32}, std::array{fp64, fp64, fp64},
                              std::array{bf16, bf16, bf16}, std::array{fp16, fp16, fp16},
                              std::array{bf16, fp32, fp32}, std::array{fp16, fp16, fp32});
  const Formula formula = GENERATE(Formula::adam, Formula::sgd, Formula::muon);
  CAPTURE(name_of(types[0]), name_of(types[2]), formula);
  const Update job{
      .formula = formula,
      .type = types[0],
      .gradient_type = types[1],
      .state_type = types[2],
      .count = 1101,
      .terms = {
          -0.7, 0.1, 0.99, 0.3, 0.9, 0.1, 0.8, 0.2, formula == Formula::sgd, {1.1, 1.2, 1e-3}}};
  MomentStatistics single;
  const auto expected = updated(job, 1, &single);
  require_same(expected[6], expected[0]);
  on_every_instruction_set([&] {
    MomentStatistics figures;
    for (MomentStatistics* wanted : {&figures, static_cast<MomentStatistics*>(nullptr)}) {
      const auto found = updated(job, job.count, wanted);
      for (std::size_t i = 0; i < found.size(); ++i) require_same(found[i], expected[i]);
    }
    if (formula != Formula::adam) return;
    require_statistics(figures.of[MomentStatistics::exp_avg], expected[2], kEps);
    require_statistics(figures.of[MomentStatistics::exp_avg_sq], expected[3], kEps);
    REQUIRE((figures.updates == single.updates && figures.ratios == single.ratios));
    for (std::size_t kind = 0; kind < MomentStatistics::kinds; ++kind) {
      const auto exact = [](const Statistics& s) {
        return std::tuple(s.count, s.zeros, s.nans, s.infs, s.min, s.max);
      };
      REQUIRE(exact(figures.of[kind]) == exact(single.of[kind]));
    }
  });
}

struct SumCase {
  DType type = fp32;
  DType wire = type;
  std::size_t shift = 0;
  bool in_place = false;  // every input but the first is an output too
  bool measured = true;
};

// The mean of `inputs`, checked against the oracle.
Values check_sum(const std::vector<Values>& inputs, SumCase c) {
  const std::size_t count = inputs[0].size();
  const auto divisor = static_cast<double>(inputs.size());
  CAPTURE(name_of(c.type), name_of(c.wire), inputs.size(), count, c.shift, c.in_place);
  const bool lossless = c.wire == c.type || size_of(c.wire) > size_of(c.type);
  Values expected = mean(inputs, c.type, c.type, divisor, lossless ? fp64 : c.wire);
  on_every_instruction_set([&] {
    std::vector<Array> arrays;
    std::vector<const void*> from;
    std::vector<void*> to;
    for (const Values& input : inputs) {
      from.push_back(arrays.emplace_back(c.type, input, c.shift).data());
      if (c.in_place && arrays.size() > 1) to.push_back(arrays.back().data());
    }
    to.push_back(arrays.emplace_back(c.type, Values(count)).data());
    const std::size_t own = (count / 2) % inputs.size();
    Statistics local;
    Statistics reduced;
    cpu::sum({from,
              to,
              c.type,
              c.wire,
              count,
              divisor,
              own,
              {c.measured ? &local : nullptr, kEps},
              {c.measured ? &reduced : nullptr, kEps},
              true});
    for (std::size_t i = 0; i < arrays.size(); ++i) {
      require_same(arrays[i].values(),
                   (c.in_place && i > 0) || i == inputs.size() ? expected : inputs[i]);
    }
    if (!c.measured) return;
    require_statistics(local, inputs[own], kEps);
    require_statistics(reduced, expected, kEps);
  });
  return expected;
}

std::vector<Values> samples(DType type, unsigned ranks, std::size_t count, bool odd) {
  std::vector<Values> inputs(ranks);
  for (unsigned rank = 0; rank < ranks; ++rank) inputs[rank] = sample(type, count, rank, odd);
  return inputs;
}

void check_measure(DType type, const Values& values, double eps = kEps) {
  Array array(type, values, 1);
  const Values held = array.values();
  on_every_instruction_set([&] {
    Statistics found;
    cpu::measure(array.data(), type, values.size(), {&found, eps});
    require_statistics(found, held, eps);
  });
}

TEST_CASE("every instruction set of this machine is tested") {
  std::set<std::string> names;
  on_every_instruction_set([&] { names.insert(cpu::instruction_set()); });
#ifdef __x86_64__
  CHECK(names.contains("scalar"));
  CHECK(names.contains("AVX2") == ((hwy::SupportedTargets() & HWY_AVX2) != 0));
  CHECK(names.contains("AVX-512") == ((hwy::SupportedTargets() & HWY_AVX3) != 0));
#endif
  CHECK(names.contains(cpu::instruction_set()));
}

TEST_CASE("pack casts and divides between all types, at any length and alignment") {
  for (const DType from : kTypes) {
    for (const DType to : kTypes) {
      for (const std::size_t count : kCounts) {
        check_pack(sample(from, count, 1), from, to, 3, 0);
        check_pack(sample(from, count, 2, true), from, to, count % 2 == 0 ? 4 : 1, 1);
      }
    }
  }
}

TEST_CASE("pack of equal types copies, or works in place, with either probe or none") {
  const DType type = GENERATE(fp32, fp64, fp16, bf16);
  const bool in_place = GENERATE(false, true);
  const double divisor = GENERATE(1, 3);
  const int probes = GENERATE(0, 1, 2, 3);
  const Values values = sample(type, 1101, 3, true);
  const Values expected = mean({values}, type, type, divisor);
  on_every_instruction_set([&] {
    Array source(type, values, 1);
    Array other(type, Values(values.size()));
    Array& destination = in_place ? source : other;
    Statistics before;
    Statistics after;
    cpu::pack({source.data(),
               type,
               destination.data(),
               type,
               values.size(),
               divisor,
               {probes % 2 == 1 ? &before : nullptr, kEps},
               {probes >= 2 ? &after : nullptr, kEps}});
    require_same(destination.values(), expected);
    require_statistics(before, probes % 2 == 1 ? values : Values(), kEps);
    require_statistics(after, probes >= 2 ? expected : Values(), kEps);
  });
}

TEST_CASE("every 16-bit value widens exactly, and survives a pass") {
  const DType type = GENERATE(fp16, bf16);
  Values values(1 << 16);
  for (unsigned bits = 0; bits < values.size(); ++bits) values[bits] = decode(type, bits);
  check_pack(values, type, fp32, 1, 0);
  check_pack(values, type, type, 1, 0);
  check_pack(values, type, type, 2, 0);
}

TEST_CASE("every tie between 16-bit values goes to the even one, and its neighbours do not") {
  const DType type = GENERATE(fp16, bf16);
  const DType from = GENERATE(fp32, fp64);
  const double nudge = std::ldexp(1, -layout_of(from).fraction_bits);
  Values values;
  for (unsigned bits = 0; std::isfinite(decode(type, bits)); ++bits) {
    const double next =
        std::min(decode(type, bits + 1), std::ldexp(2, layout_of(type).max_exponent));
    const double tie = (decode(type, bits) + next) / (bits % 3 == 0 ? -2 : 2);
    const double gap = std::max(std::abs(tie), 0x1p-126) * nudge;
    values.insert(values.end(), {round_to(from, tie - gap), tie, round_to(from, tie + gap)});
  }
  check_pack(values, from, type, 1, 0);
}

TEST_CASE("a NaN stays a NaN whatever its payload") {
  const DType type = GENERATE(fp16, bf16);
  const std::uint32_t bits = GENERATE(0x7f800001U, 0x7fffffffU, 0xffffffffU, 0xff808000U);
  const std::vector<std::uint32_t> source(67, bits);
  on_every_instruction_set([&] {
    Array destination(type, Values(source.size()));
    cpu::pack({source.data(), fp32, destination.data(), type, source.size()});
    require_same(destination.values(), Values(source.size(), kNan));
  });
}

TEST_CASE("sum adds in order and rounds once, at any length and alignment") {
  for (const DType type : kTypes) {
    for (const std::size_t count : kCounts) {
      for (const unsigned ranks : {1, 2, 3}) {
        check_sum(samples(type, ranks, count, false), {.type = type, .measured = ranks != 3});
        check_sum(samples(type, ranks, count, true),
                  {.type = type, .shift = ranks % 2, .in_place = true});
      }
    }
  }
}

TEST_CASE("sum rounds inputs and result to the wire's type") {
  for (const DType type : kTypes) {
    for (const DType wire : kTypes) {
      check_sum(samples(type, 3, 601, true), {.type = type, .wire = wire});
    }
  }
}

TEST_CASE("sum takes hundreds of inputs and outputs") {
  const DType type = GENERATE(fp32, bf16);
  check_sum(samples(type, 300, 67, false), {.type = type, .in_place = true});
}

TEST_CASE("a 16-bit mean neither overflows, underflows nor drops small terms on the way") {
  const auto all = [](double x) { return Values(67, x); };
  require_same(check_sum({all(40000), all(40000)}, {fp16}), all(40000));
  require_same(check_sum({all(0x1p-24), all(0x1p-24)}, {fp16}), all(0x1p-24));
  require_same(check_sum({all(256), all(1), all(1), all(0)}, {bf16}), all(64.5));
}

TEST_CASE("statistics match float64 where fp32 squares overflow or underflow") {
  const DType type = GENERATE(fp32, bf16, fp64);
  const int exponent = GENERATE(-140, -80, -70, -62, -52, 0, 60, 64, 120);
  CAPTURE(name_of(type), exponent);
  Values values = sample(type, 2100, 4);
  for (double& x : values) x = round_to(type, std::ldexp(x, exponent));
  check_measure(type, values, std::ldexp(kEps, exponent));
  check_sum({values, values}, {.type = type, .in_place = true});
  values.resize(values.size() - 2);  // the local input is now the one that is overwritten
  check_sum({values, values}, {.type = type, .in_place = true});
}

TEST_CASE("statistics do not drift over a long run of one value") {
  check_measure(fp32, Values(1 << 18, GENERATE(0.1, 1.0000019, 0.0)));
}

TEST_CASE("a lone odd value is found at any position") {
  const double odd = GENERATE(kNan, -kInf, -1e-30, 1e30);
  for (std::size_t at = 0; at < 600; at += 23) {
    Values values(600, 0.0);
    values[at] = odd;
    check_measure(fp32, values);
  }
}

TEST_CASE("a zero is smaller than eps, even an eps that fp32 cannot hold") {
  const double eps = GENERATE(0.0, 1e-60, 0.5, 0.5 + 1e-12, 1e60);
  Values values(67, 0.5);
  values[3] = 0;
  values[5] = 3e38;
  check_measure(fp32, values, eps);
  values[5] = -0.5;
  check_measure(fp32, values, eps);
}

TEST_CASE("a probe adds to what it already holds") {
  const Values values = sample(fp32, 700, 5, true);
  Array array(fp32, values);
  Statistics found;
  cpu::measure(array.data(), fp32, 333, {&found, kEps});
  cpu::measure(array.data(333), fp32, 367, {&found, kEps});
  require_statistics(found, values, kEps);
}

// Hidden, because it needs 4 GiB: run it as `kernels-tests [large]`.
TEST_CASE("counts beyond 2^31 work", "[.large]") {
  const std::size_t count = (std::size_t{1} << 31) + 77;
  std::vector<std::uint16_t> data(count);
  data[count - 70] = data[count - 1] = encode(bf16, 3);
  const void* inputs[] = {data.data(), data.data()};
  void* outputs[] = {data.data()};
  Statistics found;
  cpu::sum({inputs, outputs, bf16, bf16, count, 1, 0, {}, {&found, kEps}});
  CHECK(decode(bf16, data[count - 70]) == 6);
  CHECK(decode(bf16, data[count - 1]) == 6);
  CHECK(found.zeros == count - 2);
  CHECK(found.sum == 12);
}

}  // namespace
}  // namespace brigade::oracle
