// Connects Gloo, within brigade's deadline. A failure is an Error that names the rank.
#pragma once

#include <optional>
#include <string>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "torch/store.h"

namespace brigade {

// Gloo's own timeouts count the time for which a job is suspended, so they are set out of reach and
// brigade's waits keep the deadlines. Gloo multiplies this by five, in nanoseconds.
constexpr std::chrono::milliseconds gloo_timeout = std::chrono::years(10);

struct GlooConnection {
  c10::intrusive_ptr<c10d::Backend> backend;
  int devices = 1;
  std::optional<std::string> interfaces{};  // GLOO_SOCKET_IFNAME, as it was then
};

// A ProcessGroupGloo for the members, on a `store` that nothing else uses. Collective. It ends as
// any other wait during set-up does. Call it without the GIL. It shares the listening sockets and
// their threads with `other`, if that is given and has the interfaces that are wanted now.
// Otherwise members that are all on one host listen on loopback, unless GLOO_SOCKET_IFNAME is set.
GlooConnection connect_gloo(const TorchStore& store, const Membership& members,
                            const GlooConnection& other = {});

}  // namespace brigade
