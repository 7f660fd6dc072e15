// What it costs to record one task.
#include <benchmark/benchmark.h>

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

}  // namespace
}  // namespace brigade
