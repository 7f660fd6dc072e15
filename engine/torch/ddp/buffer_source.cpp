#include "torch/ddp/buffer_source.h"

#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include <array>
#include <thread>
#include <utility>

#include "torch/ddp/gpu_calls.h"

namespace brigade::ddp {
namespace {

constexpr std::size_t large_buffer_bytes = 64 << 10;
// A stream that takes longer is probably held by a collective, which may need the rank that asks.
constexpr std::chrono::seconds longest_stream_wait{1};

}  // namespace

BySize::BySize(const std::vector<NamedTensor>& buffers) {
  for (const NamedTensor& buffer : buffers) {
    require_dense(buffer);
    (buffer.tensor.nbytes() < large_buffer_bytes ? small : large).push_back(buffer);
  }
}

BufferValues BufferValues::decode(const std::string& body) {
  auto fields = split_fields(body);
  return {std::move(fields.at(0)), std::move(fields.at(1)), std::move(fields.at(2))};
}

std::string BufferValues::encode() const { return join_fields(std::array{small, large, digest}); }

// Only one state of the large buffers is kept in a round. Any other travels at once.
std::string BufferSource::at_forward(const List& buffers) {
  const BySize parts(buffers);
  const c10::Device device = place_for(buffers);
  BufferValues values{Snapshot::of(parts.small, device).encode(), {}, {}};
  Snapshot large = Snapshot::of(parts.large, device);
  const std::string digest = large.digest();

  const std::lock_guard lock(mutex_);
  if (device.is_cuda()) {
    script_stream_ = internals::cuda_stream_of(device);
    if (!marking_) marking_ = mark_collectives();
  }
  if (!kept_) kept_ = {digest, large};
  if (kept_->digest == digest) {
    values.digest = digest;
  } else {
    values.large = large.encode();
  }
  return values.encode();
}

// The digest has waited for the snapshot, so the side stream need not.
std::string BufferSource::left_out() {
  std::unique_lock lock(mutex_);
  if (!kept_) return {};
  const Snapshot values = kept_->values;
  lock.unlock();
  const c10::OptionalStreamGuard guard(side_stream(values.bytes.device()));
  return values.encode();
}

void BufferSource::on_round_end() {
  const std::lock_guard lock(mutex_);
  kept_.reset();
  stuck_ = false;
}

std::string BufferSource::as_they_are() {
  const std::lock_guard lock(walking_);
  const auto module = gone_ ? std::nullopt : walk_();
  return module ? read(unwrapped(module->buffers)) : "";
}

std::string BufferSource::last_values(const List& buffers) {
  const std::lock_guard lock(walking_);
  return std::exchange(gone_, true) ? "" : read(unwrapped(buffers));
}

// A GPU's values are copied straight to the host, which takes no kernel and no memory there.
std::string BufferSource::read(const List& buffers) {
  const NoModesGuard no_modes;
  const c10::Device device = place_for(buffers);
  const auto side = side_stream(device);
  if (side) {
    c10::Event queued(at::kCUDA);
    {
      const std::lock_guard lock(mutex_);
      const bool known = script_stream_ && script_stream_->device() == device;
      queued.record(known ? *script_stream_ : internals::cuda_stream_of(device));
    }
    for (WaitingTime waited; !stuck_ && !queued.query();) {
      stuck_ = waited.elapsed() > longest_stream_wait;
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
    queued.query() ? queued.block(*side) : follow_last_mark(*side);
  }
  const c10::OptionalStreamGuard guard(side);
  const BySize parts(buffers);
  const auto encoded = [](const List& part) { return Snapshot::of(part, at::kCPU).encode(); };
  return BufferValues{encoded(parts.small), encoded(parts.large), {}}.encode();
}

std::optional<c10::Stream> BufferSource::side_stream(c10::Device device) {
  if (!device.is_cuda()) return std::nullopt;
  const std::lock_guard lock(mutex_);
  if (!side_stream_ || side_stream_->device() != device)
    side_stream_ = internals::pooled_cuda_stream(device);
  return side_stream_;
}

}  // namespace brigade::ddp
