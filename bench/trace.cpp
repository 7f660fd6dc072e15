// What it costs to record one task, and to time one step.
#include <benchmark/benchmark.h>

#include "monitor/timings.h"
#include "transport/group.h"

namespace brigade {
namespace {

struct Alone final : Rendezvous {
  std::vector<std::string> all_gather(const std::string& mine) override { return {mine}; }
  std::string consult(const std::string& mine, const Decide& decide) override {
    return decide({&mine, 1}).front();
  }
};

void record_a_task(benchmark::State& state) {
  Group group("world", 0, {0}, Timeout{});
  group.rendezvous = std::make_unique<Alone>();
  group.watch();
  trace::OpLog op_log(group.members, "bench");
  while (state.KeepRunning()) {
    const trace::Ticket ticket = op_log.queue({"bucket allreduce", 1024, "fp32, /8", 3});
    op_log.start(ticket);
    op_log.complete(ticket);
  }
}
BENCHMARK(record_a_task);

// All that one of so many ranks does for it, with made-up laps of its peers.
void time_a_step(benchmark::State& state) {
  const auto ranks = static_cast<int>(state.range(0));
  auto group = std::make_shared<Group>("world", 0, std::vector{0}, Timeout{});
  group->rendezvous = std::make_unique<Alone>();
  const auto channel = std::make_shared<Channel>(group);
  group->members.global_ranks = first_ranks(ranks);
  monitor::Timings timings(channel);
  Device& host = channel->host().device();
  std::vector<std::uint8_t> bytes(ranks * monitor::Timings::bytes_per_rank);
  while (state.KeepRunning()) {
    timings.laps.open(host, nullptr);
    timings.write(bytes);
    timings.laps.flush(host, nullptr);
    for (auto peer = bytes.begin() + monitor::Timings::bytes_per_rank; peer != bytes.end();)
      peer = std::copy_n(bytes.begin(), monitor::Timings::bytes_per_rank, peer);
    timings.read(bytes);
    timings.laps.close(host, nullptr);
  }
  if (timings.steps() + 2 < static_cast<std::uint64_t>(state.iterations()))
    state.SkipWithError("steps went untimed");
}
BENCHMARK(time_a_step)->Arg(2)->Arg(64)->Arg(1024);

}  // namespace
}  // namespace brigade
