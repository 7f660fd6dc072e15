#include "transport/staged/gpu_wire.h"

#include <algorithm>
#include <utility>

namespace brigade {

class GpuWire::Post final : public Event {
 public:
  Post(EventPtr event, const Fault& fault) : event_(std::move(event)), fault_(fault) {}

  bool done() override { return event_->done(); }
  void synchronize(Timeout timeout = {}) override { event_->synchronize(timeout); }
  // The flag comes first: either an abort sees it, or this sees the abort's fault.
  void block(Stream consumer) override {
    handed_out = true;
    fault_.check();
    event_->block(consumer);
  }

  std::atomic<bool> handed_out{false};

 private:
  EventPtr event_;
  const Fault& fault_;  // which the event keeps alive
};

GpuWire::GpuWire(const Group& group, const std::string& carrier, std::shared_ptr<cuda::Gpu> gpu)
    : members_(group.members),
      gpu_(std::move(gpu)),
      ops_(members_, carrier, HeaderCheck::at_close, gpu_->fault()),
      order_(group.launch_order) {
  order_->add(gpu_);
}

void GpuWire::begin(Stream stream, const Header& header) {
  gpu_->fault().check();
  order_->begin(gpu_->id(), stream);
  begun_ = {ops_.queue(header), Clock::now(), gpu_->time(stream)};
}

EventPtr GpuWire::end(Stream stream) {
  begun_.end = gpu_->time(stream);
  const EventPtr event = gpu_->record(stream);
  order_->end(gpu_->id(), stream, event);
  const auto post = std::make_shared<Post>(event, gpu_->fault());
  begun_.handed_out = {post, &post->handed_out};
  const std::lock_guard lock(mutex_);
  entries_.push_back(std::move(begun_));
  return post;
}

// The events give durations. The host knows only that an end came between its last look and this
// one, and holds the GPU's clock to that.
void GpuWire::collect() {
  const std::lock_guard lock(mutex_);
  const auto before = std::exchange(looked_, Clock::now());
  for (; !entries_.empty() && entries_.front().end->passed(); entries_.pop_front()) {
    const Entry& entry = entries_.front();
    const auto now = Clock::now();
    const auto took = entry.end->since(*entry.start);
    const auto earliest = std::min(now, std::max(before, entry.queued + took));
    anchor_time_ =
        anchor_ ? std::clamp(anchor_time_ + entry.end->since(*anchor_), earliest, now) : now;
    anchor_ = entry.end;
    ops_.log.start(entry.op.ticket, anchor_time_ - took);
    ops_.log.complete(entry.op.ticket, anchor_time_);
  }
  if (!entries_.empty() && entries_.front().start->passed())
    ops_.log.start(entries_.front().op.ticket);
}

bool GpuWire::owes_results() {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(
      entries_, [](const Entry& entry) { return *entry.handed_out && !entry.end->passed(); });
}

}  // namespace brigade
