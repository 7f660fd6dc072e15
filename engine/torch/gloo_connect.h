// Connects Gloo, within brigade's deadline. A failure is an Error that names the rank.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "torch/store.h"

namespace brigade {

// Gloo's own timeouts count the time for which a job is suspended, so they are set out of reach and
// brigade's waits keep the deadlines. Gloo multiplies this by five, in nanoseconds.
constexpr std::chrono::milliseconds gloo_timeout = std::chrono::years(10);

struct GlooConnection {
  c10::intrusive_ptr<c10d::Backend> backend;
  int devices = 1;  // each has connections of its own, and a message's tag chooses among them
};

// A ProcessGroupGloo for the members, on a `store` that nothing else uses. Collective. It ends as
// any other wait during set-up does. Call it without the GIL.
GlooConnection connect_gloo(const TorchStore& store, const Membership& members);

}  // namespace brigade
