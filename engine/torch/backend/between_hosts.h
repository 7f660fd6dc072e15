// The collectives of a group whose ranks do not all share memory.
#pragma once

#include "torch/backend/collectives.h"
#include "transport/hierarchical/arrays.h"
#include "transport/hierarchical/hosts.h"

namespace brigade::backend {

class BetweenHosts final : public Collectives {
 public:
  BetweenHosts(const Call& call, hierarchical::Hosts& hosts, OpTracker& ops)
      : Collectives(call), hosts_(hosts), ops_(ops) {}

  void allreduce(const at::Tensor& data, const ReduceKernel& kernel,
                 std::optional<int> root = {}) override;
  void broadcast(const at::Tensor& data, int root) override;

 private:
  void reduce_scatter_apart(const Tensors& inputs, const at::Tensor& output,
                            const ReduceKernel& kernel) override;
  void allgather_apart(const at::Tensor& input, const Tensors& outputs) override;
  void announce(const Header& header) override;

  hierarchical::Arrays reduction(hierarchical::Pattern pattern, const Tensors& inputs,
                                 std::vector<void*> outputs, const ReduceKernel& kernel) const;
  // The payload's memory is that of the `tensors`.
  void run(const Header& header, hierarchical::Arrays payload, Tensors tensors);

  hierarchical::Hosts& hosts_;
  OpTracker& ops_;
};

}  // namespace brigade::backend
