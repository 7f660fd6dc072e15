// Updates tensors whose gradients were averaged over one channel. It keeps the connections for
// that, and no tensor's state, so any number of optimizers may share it.
//
// It is for the channel's thread. If a collective call fails, the channel is aborted.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>

#include "optimizer/worker.h"

namespace brigade::optimizer {

class Updater {
 public:
  explicit Updater(std::shared_ptr<Channel> channel);
  // For tensors that are this rank's own.
  Updater(WaitPolicy wait_policy, GpuAllocator gpu_allocator);

  Channel* channel() const { return channel_.get(); }
  int rank() const { return channel_ ? channel_->members().rank : 0; }
  int ranks() const { return channel_ ? channel_->members().size() : 1; }
  Worker& worker(DeviceId device);
  // A number that is new for each step, and the same on all ranks.
  std::uint64_t next_turn() { return ++turns_; }

  // Whether the tensor's state is a Share that this updater can go on with.
  bool has_placed(const Tensor& tensor) const;
  // Collective, once the ranks have agreed on the tensors and on `threads`. It places the states
  // that need it, and takes one step with gradients that count `factor` times.
  void update(std::span<Tensor> tensors, double factor, int threads, const StepOptions& options);

 private:
  using Tensors = std::vector<Tensor*>;

  Neighbours* neighbours_for(const Tensor& tensor) const;
  bool start_on_host(Tensor& tensor, double factor, const StepOptions& options);
  void place(const Tensors& tensors);
  void run(const Tensors& tensors, double factor, const StepOptions& options);

  const std::uint64_t id_;
  const std::shared_ptr<Channel> channel_;
  const Membership alone_;
  const GpuAllocator gpu_allocator_;
  std::uint64_t turns_ = 0;
  std::optional<std::unique_ptr<Neighbours>> neighbours_;  // empty until the first update
  std::map<DeviceId, std::unique_ptr<Worker>> workers_;
};

}  // namespace brigade::optimizer
