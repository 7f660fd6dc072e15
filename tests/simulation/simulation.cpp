#include "simulation/simulation.h"

#include "simulation/machine.h"

namespace brigade::simulation {

Troubled::Troubled(const Trouble& trouble) {
  const Locked machine;
  machine->trouble = trouble;
  machine->calls.clear();
}
Troubled::~Troubled() {
  const Locked machine;
  machine->trouble = {};
  ++machine->troubles_ended;
}

Frozen::Frozen() { ++Locked()->frozen; }
Frozen::~Frozen() { --Locked()->frozen; }

Calls calls() { return Locked()->calls; }
ncclConfig_t last_config() { return Locked()->last_config; }
Counts counts(int gpu) { return Locked()->gpus[gpu].counts; }
void reset_peak(int gpu) { Locked()->gpus[gpu].counts.peak_bytes = 0; }
std::set<int> take_contexts() { return std::exchange(Locked()->contexts, {}); }
int live_objects() { return Locked()->live_objects; }

std::shared_ptr<void> occupy(cudaStream_t stream) {
  auto held = std::make_shared<char>();
  const Locked machine;
  machine->push(machine->stream(stream), {[weak = std::weak_ptr(held)] { return weak.expired(); }});
  return held;
}

}  // namespace brigade::simulation

// For tests in Python.
extern "C" void simulation_counts(int gpu, brigade::simulation::Counts* counts) {
  *counts = brigade::simulation::counts(gpu);
}
