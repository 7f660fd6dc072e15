#pragma once

#include <memory>

#include "transport/group.h"
#include "transport/shm/courier.h"
#include "transport/shm/pipeline.h"

namespace brigade::shm {

// A group whose ranks have proved that they share memory.
struct Node {
  std::unique_ptr<Courier> courier;
  std::unique_ptr<Pipeline> pipeline;
  // The helper if this rank has a core to spare, or BRIGADE_THREADS says so.
  Driver driver = Driver::caller;
};

// Collective. Returns null, on every rank, if host tensors must cross a network: the ranks are on
// several hosts, BRIGADE_TRANSPORT names a network, or sharing memory failed (with a warning).
// If BRIGADE_TRANSPORT demands shm and that cannot work, it is an error.
std::unique_ptr<Node> connect(Group& group);

}  // namespace brigade::shm
