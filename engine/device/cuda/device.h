// One GPU as a device. Only allocating and freeing memory make the host wait for the GPU.
//
// Any thread may call a Gpu. A CUDA call that fails throws an Error that names the GPU and the
// cure. Freeing has a deadline like any other wait, and after that goes on in the background.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>

#include "core/wait.h"
#include "device/device.h"

namespace brigade::cuda {

struct CastJob;

class Gpu final : public Device {
 public:
  Gpu(int index, const WaitPolicy& wait_policy, GpuAllocator allocator = {});

  // Once the fault is set, querying an event throws it, since what the streams do from then on
  // cannot be trusted. Streams can still be made to wait for each other.
  Fault& fault();
  // Zeroed host memory that kernels can reach at the same address.
  std::shared_ptr<void> allocate_mapped(std::size_t bytes) const;
  // While the lock is held, no memory or stream is freed. This protects a thread that may go on
  // after its caller has stopped waiting for it.
  std::unique_lock<std::mutex> pin();

  DeviceId id() const override { return DeviceId::cuda(index_); }
  std::size_t alignment() const override { return 256; }
  DeviceId locate(const void* data) const override;
  std::shared_ptr<std::byte> allocate(std::size_t bytes) override;
  std::shared_ptr<Statistics> allocate_statistics(std::size_t count) override;
  std::shared_ptr<void> make_stream() override;
  EventPtr record(Stream stream) override;
  bool is_capturing(Stream stream) override;
  std::shared_ptr<Timer> time(Stream stream) override;
  void pack(Stream stream, PackJob job) override;
  void mean(Stream stream, MeanJob job) override;
  void sum(Stream stream, SumJob job) override;
  void measure(Stream stream, MeasureJob job) override;
  void derive(Stream stream, const DeriveJob& job) override;
  void copy(Stream stream, void* destination, const void* source, std::size_t bytes) override;
  void zero(Stream stream, void* destination, std::size_t bytes) override;

 private:
  struct State;
  class Pooled;
  class Mark;
  class TimedMark;

  void cast(Stream stream, CastJob& job, const Readings& readings);

  int index_;
  GpuAllocator allocator_;
  std::shared_ptr<State> state_;  // events and tables may outlive the device
  std::shared_ptr<void> zeroing_stream_;
  std::mutex mutex_;
  std::map<Stream, std::shared_ptr<std::byte>> partials_;  // for each stream that has measured
};

}  // namespace brigade::cuda
