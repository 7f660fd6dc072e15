// The model profile, as the C++ reducer writes it. A pure function, for any thread.
#pragma once

#include <span>
#include <string>

#include "bucket/tensor.h"

namespace brigade {

// The CSV file that `brigade-bench --model` replays. `seconds` has each tensor's time of arrival.
std::string encode_profile(std::span<const TensorEntry> tensors, std::span<const double> seconds);

}  // namespace brigade
