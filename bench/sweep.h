// Times one bucket size for every contender.
#pragma once

#include <string>
#include <vector>

#include "contenders.h"

namespace brigade::bench {

struct SweepOptions {
  DType type = DType::fp32;
  std::size_t tensors = 4;  // in a bucket
  int rounds = 15;
  Extras extras{};
};

// Seconds for one bucket, on the slowest rank: the quartiles over the rounds.
struct Timing {
  std::string name;
  double low = 0;
  double median = 0;
  double high = 0;
};

// "25MiB", "4 kib", or a bare number of MiB. Throws a UsageError.
std::size_t parse_size(const std::string& text);

Workload::Shape shape_for(std::size_t bucket_bytes, const SweepOptions& options);

// Collective. Contenders take turns in shuffled order, so that noise falls on all alike.
std::vector<Timing> measure(const Communicator& communicator, Device& device, Workload::Shape shape,
                            const SweepOptions& options);

}  // namespace brigade::bench
