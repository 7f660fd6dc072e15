// Which tensors share a bucket, in a form that can be saved and given to a later run.
#pragma once

#include <brigade/types.h>

#include <optional>
#include <string>
#include <vector>

namespace brigade {

// A bucket takes latency + seconds_per_byte x its bytes on the wire.
struct TransportCost {
  double latency = 0;  // in seconds
  double seconds_per_byte = 0;
  bool overlaps = true;  // false if backward stands still while a bucket is reduced
};

struct BRIGADE_API ReducerPlan {
  struct Tensor {
    std::string name;
    std::size_t count = 0;
  };
  // The measurements by which the buckets were cut.
  // Times count from a step's first gradient, in seconds.
  struct Estimate {
    TransportCost cost;
    double backward = 0;  // measured
    double step = 0;      // predicted: when the last bucket is done
  };

  std::vector<std::vector<Tensor>> buckets;  // in the order of launch
  std::vector<Tensor> others;                // in no bucket, as a frozen parameter is
  std::optional<Estimate> estimate;          // none unless Options::bucket_auto chose the cuts

  // As JSON. Both throw a UsageError that names the file.
  void save(const std::string& path) const;
  static ReducerPlan load(const std::string& path);
};

}  // namespace brigade
