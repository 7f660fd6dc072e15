// What the simulation reads from the environment.
#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include "simulation/simulation.h"

namespace brigade::simulation {

std::optional<std::string> variable(const char* name);

// How many cards the host has, as NVML counts them.
int cards();

// As CUDA does, a process reads these once, as it first uses a GPU.
struct Settings {
  Settings();

  // Under scripts/simulate-gpus, work runs by itself after a short lag. Otherwise it runs only when
  // the host waits or polls for it.
  bool whole_run = false;
  std::vector<int> visible;  // the card of each of CUDA's devices
  Collectives collectives = Collectives::side_by_side;
  unsigned seed = 1;
  bool launches_block = false;   // CUDA_LAUNCH_BLOCKING
  bool implicit_order = false;   // NCCL_LAUNCH_ORDER_IMPLICIT
  unsigned hardware_queues = 0;  // CUDA_DEVICE_MAX_CONNECTIONS. With 0, each stream has its own.
};

// Tells the hosts of a job apart.
std::size_t host_hash();

}  // namespace brigade::simulation
