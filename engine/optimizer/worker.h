// What an optimizer's step needs of one device. It is for its updater's thread.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "kernels/checksum.h"
#include "monitor/survey.h"
#include "optimizer/schedule.h"
#include "transport/channel.h"

namespace brigade::optimizer {

// Collective among the `neighbours`: zeroed memory from each of them.
inline Arena::Views share_memory(Channel& neighbours, std::size_t bytes) {
  return neighbours.node()->share_memory(bytes, {OpKind::optimizer_update, 0},
                                         neighbours.members().wait_policy);
}

class Worker {
 public:
  virtual ~Worker() = default;

  // Where a Survey measures this device's tensors.
  virtual monitor::Survey::Where where(const StepOptions& options) = 0;
  // One for each sample. It waits for the device.
  virtual std::vector<std::uint64_t> checksums(std::span<const Sample> samples,
                                               const StepOptions& options) = 0;

  // The calls below are collective among the `neighbours`, the ranks that share this rank's host
  // (Channel::within_host()). If that channel is null, this rank has whole tensors.
  virtual std::shared_ptr<Arena> allocate(std::size_t bytes, Channel* neighbours) = 0;
  // Comes before the meeting that precedes update(). `threads` is the most that any rank has.
  virtual void prepare(std::span<Tensor* const> /*tensors*/, Channel* /*neighbours*/,
                       int /*threads*/) {}
  // It waits for a GPU only if it takes figures. If a peer fails and this rank can complete the
  // update alone, it does so and returns the error. Otherwise it throws.
  virtual std::exception_ptr update(std::span<const Job> jobs, Channel* neighbours,
                                    const StepOptions& options) = 0;
};

// `alone` is a group of just this rank.
std::unique_ptr<Worker> make_host_worker(const Membership& alone);
// Only in a build with CUDA.
std::unique_ptr<Worker> make_gpu_worker(DeviceId device, const Membership& alone,
                                        const GpuAllocator& gpu_allocator);

}  // namespace brigade::optimizer
