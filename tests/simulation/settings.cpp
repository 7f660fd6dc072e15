#include "simulation/settings.h"

#include <unistd.h>

#include <array>
#include <cstdlib>
#include <numeric>
#include <sstream>

namespace brigade::simulation {
namespace {

int number(const char* name, int otherwise) {
  const auto text = variable(name);
  return text ? std::atoi(text->c_str()) : otherwise;
}

// CUDA stops at the first word that names no card.
std::vector<int> visible_cards() {
  std::vector<int> visible(cards());
  std::iota(visible.begin(), visible.end(), 0);
  const auto chosen = variable("CUDA_VISIBLE_DEVICES");
  if (!chosen) return visible;
  visible.clear();
  std::istringstream words(*chosen);
  for (int card = 0; words >> card && card >= 0 && card < cards(); words.ignore()) {
    visible.push_back(card);
  }
  return visible;
}

}  // namespace

std::optional<std::string> variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? std::optional<std::string>(value) : std::nullopt;
}

int cards() { return number("SIMULATED_GPUS", Trouble{}.gpus); }

Settings::Settings()
    : whole_run(variable("SIMULATED_GPUS")),
      launches_block(number("CUDA_LAUNCH_BLOCKING", 0) != 0),
      implicit_order(number("NCCL_LAUNCH_ORDER_IMPLICIT", 0) != 0),
      hardware_queues(number("CUDA_DEVICE_MAX_CONNECTIONS", 0)) {
  if (!whole_run) {
    visible.resize(cards());
    std::iota(visible.begin(), visible.end(), 0);
    return;
  }
  visible = visible_cards();
  seed = number("SIMULATION_SEED", getpid()) + number("RANK", 0);
  collectives = number("SIMULATION_ANY_ORDER", 0) != 0 ? Collectives::in_any_order
                                                       : Collectives::in_call_order;
}

std::size_t host_hash() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return std::hash<std::string_view>()(name.data());
}

}  // namespace brigade::simulation
