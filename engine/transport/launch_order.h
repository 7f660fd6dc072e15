// Keeps one group's collectives apart on each GPU, whichever communicator runs them.
//
// Two NCCL communicators can deadlock even if all ranks call them in one order, because a GPU may
// start two streams' kernels either way round, and need not have room for both. Stock DDP is safe
// since all of a group's collectives share one communicator. Each of brigade's channels has its
// own, so each collective's stream waits for the group's previous collective.
//
// Any thread may call it. A GPU that was never added, or whose devices are gone, is left alone.
#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "device/device.h"

namespace brigade {

class LaunchOrder {
 public:
  // For as long as it lives, this device serves to record events on its GPU.
  void add(const std::shared_ptr<Device>& device);
  // Null if there is none.
  std::shared_ptr<Device> device(DeviceId gpu);

  // Before a collective is queued on `stream`, and afterwards with an event that follows it.
  void begin(DeviceId gpu, Stream stream);
  void end(DeviceId gpu, Stream stream, EventPtr event);

 private:
  struct Gpu {
    std::vector<std::weak_ptr<Device>> devices;
    Stream stream = nullptr;  // of the last collective
    EventPtr end;
  };

  std::mutex mutex_;
  std::map<DeviceId, Gpu> gpus_;
};

}  // namespace brigade
