// brigade-bench --model.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "device/device.h"

namespace brigade::bench {

struct ModelArguments {
  std::string model;
  std::vector<std::string> sizes{"1", "5", "25", "100"};
  std::optional<double> backward_ms{};
  std::optional<DType> type{};  // in place of the profile's
  std::optional<DType> wire{};
  int rounds = 9;
  bool idle = false;
  bool json = false;
  bool progress = false;
};

// Collective over MPI_COMM_WORLD. All ranks throw the same UsageError.
void replay_model(const ModelArguments& arguments, Device& device, const std::string& description);

}  // namespace brigade::bench
