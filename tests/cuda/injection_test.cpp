// Eight ranks, of which one has a call to CUDA or NCCL fail. Every rank must end with the cause,
// long before its deadline, and free all that it had.
#include <barrier>
#include <optional>

#include "cuda/support.h"

namespace brigade::test {
namespace {

using namespace std::chrono_literals;

constexpr int ranks = 8;

enum class Phase : std::uint8_t { start, step };

// The trouble begins with the phase. Without a `failing_call`, the job ends with it too, and the
// result is the calls that it made.
simulation::Calls train(Phase phase, const simulation::Trouble& trouble) {
  const int before = simulation::live_objects();
  std::optional<simulation::Troubled> troubled;
  simulation::Calls calls;
  std::barrier begin(ranks, [&]() noexcept { troubled.emplace(trouble); });
  std::barrier end(ranks, [&]() noexcept { calls = simulation::calls(); });
  run_everywhere(ranks, [&](Rank& rank) {
    rank.group->members.log = {};
    void* data = rank.gradient(Values(4, rank.id())).data;
    std::optional<Reducer> reducer;
    const auto step = [&] {
      for (std::size_t t = 2; t-- > 0;) reducer->ready(t, {data, 4, DType::fp32, rank.stream()});
      reducer->finish(rank.stream());
    };
    const auto job = [&] {
      if (phase == Phase::start) begin.arrive_and_wait();
      reducer.emplace(rank.communicator(), rank.specs({4, 4}), Options{.bucket_tensors = 1});
      if (phase == Phase::step) {
        step();
        rank.device->record(rank.stream())->synchronize();
        begin.arrive_and_wait();
        step();
      }
      for (int more = 0; trouble.failing_call > 0 && more < 1000; ++more) step();
    };
    if (trouble.failing_call > 0) {
      const bool nccl = trouble.failing_function.starts_with("nccl");
      rank.expect_error<Error>(job, {nccl ? "unhandled system error" : "simulated"});
    } else {
      job();
    }
    end.arrive_and_wait();
  });
  troubled.reset();
  CHECK(all_freed(before));
  return calls;
}

// `choose` picks from the numbers 1 to `count`, of one function's calls.
void fail_in_turn(Phase phase, int gpu, const std::function<bool(int call, int count)>& choose) {
  const simulation::Calls calls = train(phase, {.failing_gpu = gpu});
  REQUIRE(calls.contains("nccl's collectives"));
  for (const auto& [function, count] : calls) {
    // How often these are called depends on the GPU's pace.
    const bool pooled = function == "cudaEventCreateWithFlags";
    const bool varies =
        pooled || function == "cudaEventQuery" || function == "ncclCommGetAsyncError";
    if (pooled && phase == Phase::step) continue;
    for (int call = 1; call <= (varies ? 1 : count); ++call) {
      if (!choose(call, count)) continue;
      INFO("call " << call << " of " << function);
      train(phase, {.failing_gpu = gpu, .failing_call = call, .failing_function = function});
    }
  }
}

TEST_CASE("any call of a step may fail") {
  fail_in_turn(Phase::step, 5, [](int, int) { return true; });
}

TEST_CASE("the first or the last call of any function may fail as a reducer starts") {
  fail_in_turn(Phase::start, 0, [](int call, int count) { return call == 1 || call == count; });
}

TEST_CASE("any call may fail as a reducer starts", "[.slow]") {
  fail_in_turn(Phase::start, 5, [](int, int) { return true; });
}

}  // namespace
}  // namespace brigade::test
