// The ways of averaging a bucket that brigade-bench compares.
#pragma once

#include <functional>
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

// Sums in place. On a GPU it uses the default stream.
using Allreduce = std::function<void(void* data, std::size_t count, DType type)>;

// A library whose allreduce is timed in a pipeline: pack, allreduce, scale.
struct Peer {
  std::string name;
  Allreduce allreduce;
};

struct Extras {
  bool statistics = false;  // brigade once more, taking statistics
  std::vector<Peer> peers{};
};

// brigade, MPI's or NCCL's pipeline, a plain copy, and then the extras. Collective.
std::vector<std::unique_ptr<Contender>> make_contenders(const Communicator& communicator,
                                                        Workload& workload, const Extras& extras);

}  // namespace brigade::bench
