#include "torch/ddp/step_timer.h"

namespace brigade::ddp {

void StepTimer::on_flush(const Close& close) {
  timings_->write(close.bytes);
  mark(close.replica, &monitor::Laps::flush);
}

void StepTimer::on_flags(const Close& close) {
  if (close.flags.any_failed()) return timings_->laps.abandon();
  timings_->read(close.bytes);
  if (close.cause != Cause::backward) return timings_->laps.skip();
  mark(close.replica, &monitor::Laps::close);
}

// By the clock of the model's first GPU, if it has any.
void StepTimer::mark(const Replica& replica, void (monitor::Laps::*point)(Device&, Stream)) {
  Device* device = &replica.channel->host().device();
  for (const Bucket& bucket : replica.buckets()) {
    if (bucket.plan().device.kind == DeviceId::Kind::host) continue;
    device = &bucket.device();
    break;
  }
  (timings_->laps.*point)(*device, current_stream(device->id()));
}

}  // namespace brigade::ddp
