// Updates tensors whose gradients were averaged over one channel. It keeps the memory for
// that, and no tensor's state, so any number of optimizers may share it.
//
// It is for the channel's thread. If a collective call fails, the caller must abort().
#pragma once

#include <map>
#include <memory>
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
  // Those of the states that this updater has placed, in an order that is the same on all ranks.
  std::vector<Share*> shares_among(std::span<const std::shared_ptr<State>> states) const;

  // These are collective, once the ranks have agreed on their arguments.
  // Takes the shares out of their arenas, into new ones that hold nothing else.
  void move(std::span<Share* const> shares, const StepOptions& options);
  // Places the states that need it, and does all else that comes before a step with gradients that
  // count `factor` times. When it returns, all neighbours have come as far. `threads` is the most
  // that any rank has.
  void prepare(std::span<Tensor> tensors, double factor, int threads, const StepOptions& options);
  // Takes that step. It goes on after an error where it can, and returns the first.
  std::exception_ptr update(std::span<Tensor> tensors, double factor, const StepOptions& options);

  // Fails the peers' part in all that is pending.
  void abort(const std::exception_ptr& error);

 private:
  using Tensors = std::vector<Tensor*>;

  Channel* neighbours_for(bool whole) const;
  static void meet(Channel* neighbours);
  void start_on_host(Tensor& tensor, double factor, const StepOptions& options);
  void place(const Tensors& tensors);
  void find_direction(Tensor& tensor, double factor) const;
  std::exception_ptr run(const Tensors& tensors, double factor, const StepOptions& options);

  const std::uint64_t id_;
  const std::shared_ptr<Channel> channel_;
  const Membership alone_;
  const GpuAllocator gpu_allocator_;
  std::uint64_t turns_ = 0;
  std::uint64_t shares_ = 0;  // that it has made
  std::map<DeviceId, std::unique_ptr<Worker>> workers_;
};

}  // namespace brigade::optimizer
