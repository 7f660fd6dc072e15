#include "transport/launch_order.h"

#include <utility>

namespace brigade {

void LaunchOrder::add(const std::shared_ptr<Device>& device) {
  const std::lock_guard lock(mutex_);
  auto& devices = gpus_[device->id()].devices;
  std::erase_if(devices, [](const auto& weak) { return weak.expired(); });
  devices.push_back(device);
}

std::shared_ptr<Device> LaunchOrder::device(DeviceId gpu) {
  const std::lock_guard lock(mutex_);
  for (const auto& weak : gpus_[gpu].devices) {
    if (auto alive = weak.lock()) return alive;
  }
  return nullptr;
}

void LaunchOrder::begin(DeviceId gpu, Stream stream) {
  const std::lock_guard lock(mutex_);
  if (const Gpu& last = gpus_[gpu]; last.end && last.stream != stream) last.end->block(stream);
}

void LaunchOrder::end(DeviceId gpu, Stream stream, EventPtr event) {
  const std::lock_guard lock(mutex_);
  gpus_[gpu].stream = stream;
  std::swap(gpus_[gpu].end, event);  // so that the old one is freed outside the lock
}

}  // namespace brigade
