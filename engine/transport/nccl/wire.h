// The wire for NVIDIA's GPUs: NCCL's collectives, made safe to give up on.
//
// The host never waits for a collective, so a watchdog thread does: it aborts on NCCL's
// asynchronous errors and at the deadline. The abort frees the stream, and whatever was queued
// behind it then runs, such as an optimizer. So that it cannot take a half-finished sum for a
// gradient, each sum is followed by a kernel that turns it into NaN after an abort. And as the host
// would not learn of that before it saved the weights, the process ends instead of freeing a stream
// that something has been queued behind, unless the program restores its weights after an error
// (Generation::restores_weights).
#pragma once

#include <condition_variable>
#include <deque>
#include <memory>
#include <thread>

#include "transport/nccl/communicator.h"
#include "transport/staged/gpu_wire.h"

namespace brigade::nccl {

class NcclWire final : public GpuWire {
 public:
  NcclWire(const Group& group, std::shared_ptr<cuda::Gpu> gpu, const Library& library);
  ~NcclWire() override;

  // Collective, before any other call. Every rank passes the same `id`.
  void connect(const Group& group, const ncclUniqueId& id);

  std::string name() const override { return name_; }
  EventPtr end(Stream stream) override;
  void move(Stream stream, const Arrays& arrays) override;
  void abort(std::exception_ptr error) override;

 private:
  struct Pending {
    Header header;
    EventPtr end;
  };

  void queue(Stream stream, const Arrays& arrays);
  void spoil_if_aborted(Stream stream, void* data, std::size_t bytes);
  void watch_until(EventPtr end);
  void watch(const std::stop_token& stop);
  bool rest(const std::stop_token& stop);
  void inspect();
  bool has_unfinished();

  const std::string name_;
  const std::shared_ptr<const Generation> generation_;
  const std::function<void()> on_broken_gradients_;
  const std::shared_ptr<std::uint32_t> aborted_;  // kernels read it
  std::mutex abort_mutex_;
  Communicator communicator_;

  std::mutex pending_mutex_;
  std::condition_variable_any busy_;
  std::deque<Pending> pending_;
  Clock::time_point progress_;  // the oldest pending collective's deadline counts from here
  Clock::time_point inspected_;

  std::jthread watchdog_;
};

}  // namespace brigade::nccl
