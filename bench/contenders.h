// The ways of averaging a bucket that brigade-bench compares.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "workload.h"

namespace brigade::bench {

class Contender {
 public:
  virtual ~Contender() = default;
  virtual std::string name() const = 0;
  // Takes every bucket of the workload in turn, and finishes each before it starts the next.
  virtual void pass() = 0;
  // Throws if the last pass left a wrong result.
  virtual void verify() = 0;
};

// brigade, then the peer's pipeline (pack, allreduce, scale), then a plain copy. Collective.
std::vector<std::unique_ptr<Contender>> make_contenders(const Communicator& communicator,
                                                        Workload& workload);

}  // namespace brigade::bench
