// Plays a profile's backward through the engine, once for each bucket size.
#pragma once

#include <brigade/brigade.h>

#include <functional>
#include <optional>
#include <vector>

#include "device/device.h"
#include "profile.h"

namespace brigade::bench {

struct ReplayOptions {
  std::vector<std::size_t> sizes;  // in bytes; the automatic cuts are always added
  std::optional<DType> wire;
  int rounds = 0;
  // Whether a rank keeps its core busy between gradients, as a backward on the CPU does.
  bool busy = false;
  // Told of each pass as it ends.
  std::function<void(int done, int total)> progress;
};

// The quartiles over the rounds, of seconds on the slowest rank.
struct Quartiles {
  double low = 0;
  double median = 0;
  double high = 0;

  double spread() const { return high - low; }
};

struct SizeResult {
  std::optional<std::size_t> size;  // none for the automatic cuts
  std::size_t buckets = 0;
  Quartiles step;      // from the start of backward until every result is there
  Quartiles transfer;  // the same with every gradient ready at once
  double predicted = 0;
};

struct Replay {
  std::vector<SizeResult> results;
  TransportCost cost;
  std::size_t wire_bytes = 0;
};

// The most memory that one rank uses.
std::size_t replay_bytes(const Profile& profile, const ReplayOptions& options);

// Collective. The sizes take turns in shuffled order, and every size's results are verified.
Replay replay(const Communicator& communicator, Device& device, const Profile& profile,
              const ReplayOptions& options);

}  // namespace brigade::bench
