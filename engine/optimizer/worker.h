// What an optimizer's step needs of one device. It is for its updater's thread.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "kernels/checksum.h"
#include "monitor/survey.h"
#include "optimizer/neighbours.h"
#include "optimizer/schedule.h"

namespace brigade::optimizer {

class Worker {
 public:
  virtual ~Worker() = default;

  // Where a Survey measures this device's tensors.
  virtual monitor::Survey::Where where(const StepOptions& options) = 0;
  // One for each sample. It waits for the device.
  virtual std::vector<std::uint64_t> checksums(std::span<const Sample> samples,
                                               const StepOptions& options) = 0;

  // These three are collective among the `neighbours`. Without any, this rank has whole tensors.
  virtual std::shared_ptr<Arena> allocate(std::size_t bytes, Neighbours* neighbours) = 0;
  // Comes before the meeting that precedes update().
  virtual void prepare(std::span<Tensor* const> /*tensors*/, Neighbours* /*neighbours*/) {}
  // It waits for a GPU only if it takes figures. If a peer fails and this rank can complete the
  // update alone, it does so and returns the error. Otherwise it throws.
  virtual std::exception_ptr update(std::span<const Job> jobs, Neighbours* neighbours,
                                    const StepOptions& options) = 0;
};

// `alone` is a group of just this rank.
std::unique_ptr<Worker> make_host_worker(const Membership& alone);
// Only in a build with CUDA.
std::unique_ptr<Worker> make_gpu_worker(DeviceId device, const Membership& alone,
                                        const GpuAllocator& gpu_allocator);

}  // namespace brigade::optimizer
