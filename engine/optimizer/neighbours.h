// The ranks of a channel that share memory with this one, and split an optimizer's work with it.
//
// It is for its channel's thread. All calls that can fail are collective among those ranks.
#pragma once

#include <map>
#include <memory>

#include "optimizer/arena.h"
#include "transport/channel.h"
#include "transport/shm/node.h"

namespace brigade::optimizer {

class Neighbours {
 public:
  // Collective over the whole channel, with the same `threads`. Null if this rank has none.
  static std::unique_ptr<Neighbours> connect(Channel& channel, int threads);
  Neighbours(Channel& channel, std::unique_ptr<shm::Node> node);

  const Membership& members() const { return pipeline().members(); }
  const Group& group() const { return channel_.group(); }
  // Whether the channel's rank 0 is one of them.
  bool lead() const { return node_->neighbours.front() == 0; }

  shm::Pipeline& pipeline() const { return *node_->pipeline; }
  void run(const std::shared_ptr<shm::Task>& task) const;
  void meet() const;
  // Zeroed memory from each of them.
  Arena::Views share_memory(std::size_t bytes) const;
  // A GPU's transport between them alone.
  Transport& transport(DeviceId device);

  // Fails the peers' part in all that is pending.
  void abort(const std::exception_ptr& error);

 private:
  Channel& channel_;
  std::unique_ptr<shm::Node> node_;
  std::map<DeviceId, std::unique_ptr<Transport>> gpus_;  // if the channel has other hosts too
};

}  // namespace brigade::optimizer
