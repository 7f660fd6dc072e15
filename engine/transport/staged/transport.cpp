#include "transport/staged/transport.h"

#include <brigade/error.h>

#include <algorithm>
#include <bit>
#include <utility>

namespace brigade {
namespace {

class StagedTransport final : public Transport {
 public:
  StagedTransport(const Group& group, std::shared_ptr<Device> device, std::unique_ptr<Wire> wire)
      : members_(group.members),
        device_(std::move(device)),
        wire_(std::move(wire)),
        stripe_bytes_(device_->alignment() * members_.size()),
        scratch_limit_(std::max<std::size_t>(group.scratch_bytes / stripe_bytes_, 1) *
                       stripe_bytes_),
        stream_(device_->make_stream()) {}

  ~StagedTransport() override { wire_->close(); }

  std::string name() const override { return wire_->name(); }
  Device& device() override { return *device_; }
  OpTracker& ops() override { return wire_->ops(); }

  std::vector<std::unique_ptr<BucketMemory>> allocate(
      std::span<const BucketShape> shapes) override {
    std::size_t converted = 0;
    for (const BucketShape& shape : shapes) {
      if (shape.wire != shape.type) {
        converted = std::max(converted, shape.count * size_of(shape.wire));
      }
    }
    if (converted > converted_bytes_) {
      device_->record(stream())->synchronize();
      converted_ = device_->allocate(converted);
      converted_bytes_ = converted;
    }
    return private_buckets(*device_, shapes);
  }

  EventPtr reduce(Reduction job) override {
    const Header header = job.header();
    const std::size_t begin = job.begin();
    const std::size_t count = job.count();
    for (Span& span : job.spans) span.offset -= begin;
    std::byte* result = job.memory->block().get() + begin * size_of(job.type);
    std::byte* buffer = job.wire == job.type ? result : converted_.get();

    // The wire's own fp16 sum could overflow, unless the values are scaled down first. A power of
    // two does that without rounding.
    const bool native = uses_native_sum(job);
    const double prescale =
        native && job.wire == DType::fp16 ? std::bit_ceil(static_cast<unsigned>(job.divisor)) : 1;

    for (const EventPtr& event : job.pre) event->block(stream());
    device_->pack(stream(), {job.spans, job.type, buffer, job.wire, count, prescale, job.local});
    wire_->begin(stream(), header);
    if (native) {
      wire_->sum(stream(), buffer, count, job.wire);
    } else {
      ordered_mean(buffer, count, job.wire, job.divisor);
    }
    const double divisor = native ? job.divisor / prescale : 1;
    if (divisor != 1 || buffer != result || job.reduced.table) {
      device_->mean(stream(), {std::move(job.spans), buffer, job.wire, result, job.type, divisor,
                               job.reduced});
    }
    return wire_->end(stream());
  }

  EventPtr broadcast(void* data, std::size_t bytes, int root, EventPtr pre) override {
    pre->block(stream());
    wire_->begin(stream(),
                 {OpKind::broadcast, bytes, cat("bytes from ", members_.global_ranks.at(root))});
    wire_->broadcast(stream(), data, bytes, root);
    return wire_->end(stream());
  }

  EventPtr all_gather(void* blocks, std::size_t block_bytes, EventPtr pre,
                      OpKind purpose) override {
    pre->block(stream());
    wire_->begin(stream(), {purpose, block_bytes});
    wire_->all_gather(stream(), blocks, block_bytes);
    return wire_->end(stream());
  }

  EventPtr allreduce(void* data, std::size_t count, Exact exact, EventPtr pre) override {
    pre->block(stream());
    wire_->begin(stream(), {OpKind::allreduce, count, exact.name()});
    wire_->allreduce(stream(), data, count, exact);
    return wire_->end(stream());
  }

  EventPtr barrier(const Header& /*header*/) override { throw Error(name() + " has no barrier"); }

  EventPtr allreduce_or(std::span<std::uint8_t> /*flags*/) override {
    throw Error(name() + " carries no flags");
  }

  void abort(std::exception_ptr error) override { wire_->abort(std::move(error)); }
  void hold_back(Stream other) override { device_->record(stream())->block(other); }

 private:
  Stream stream() const { return stream_.get(); }

  bool uses_native_sum(const Reduction& job) const {
    if (!wire_->can_sum(job.wire)) return false;
    return job.accumulate != Accumulate::fp32 || size_of(job.wire) > 2;
  }

  // Takes the buffer through the scratch memory a chunk at a time. The wire needs equal slices, and
  // there is no room for padding in the buffer. So a chunk is whole stripes, each of one aligned
  // line for every rank, and what is left at the end travels in a padded copy.
  void ordered_mean(std::byte* buffer, std::size_t count, DType type, int divisor) {
    if (!scratch_) scratch_ = device_->allocate(scratch_limit_ + stripe_bytes_);
    const std::size_t bytes = count * size_of(type);
    const std::size_t whole = bytes / stripe_bytes_ * stripe_bytes_;
    for (std::size_t done = 0; done < whole; done += scratch_limit_) {
      ordered_mean_of_chunk(buffer + done, std::min(scratch_limit_, whole - done), type, divisor);
    }
    if (whole == bytes) return;
    std::byte* tail = scratch_.get() + scratch_limit_;
    device_->copy(stream(), tail, buffer + whole, bytes - whole);
    ordered_mean_of_chunk(tail, stripe_bytes_, type, divisor);
    device_->copy(stream(), buffer + whole, tail, bytes - whole);
  }

  void ordered_mean_of_chunk(std::byte* chunk, std::size_t bytes, DType type, int divisor) {
    const Slicing slicing = Slicing::one_chunk(bytes, members_.size());
    SumJob job{{},
               chunk + slicing.start(0, members_.rank),
               type,
               slicing.width() / size_of(type),
               1.0 * divisor};
    for (int rank = 0; rank < members_.size(); ++rank) {
      job.inputs.push_back(scratch_.get() + slicing.start(0, rank));
    }
    wire_->all_to_all(stream(), chunk, scratch_.get(), slicing.width());
    device_->sum(stream(), std::move(job));
    wire_->all_gather(stream(), chunk, slicing.width());
  }

  Membership members_;
  std::shared_ptr<Device> device_;
  std::unique_ptr<Wire> wire_;
  std::size_t stripe_bytes_;
  std::size_t scratch_limit_;
  std::shared_ptr<std::byte> scratch_;
  // A bucket in its wire type, where that is not its own. The stream handles one at a time.
  std::shared_ptr<std::byte> converted_;
  std::size_t converted_bytes_ = 0;
  std::shared_ptr<void> stream_;  // last, so that it drains before the rest is destroyed
};

}  // namespace

std::unique_ptr<Transport> make_staged_transport(const Group& group, std::shared_ptr<Device> device,
                                                 std::unique_ptr<Wire> wire) {
  return std::make_unique<StagedTransport>(group, std::move(device), std::move(wire));
}

}  // namespace brigade
