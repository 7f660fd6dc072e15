#include "transport/staged/transport.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace brigade {
namespace {

class StagedTransport final : public Transport {
 public:
  StagedTransport(std::unique_ptr<GpuWire> wire, std::size_t scratch_bytes)
      : wire_(std::move(wire)), scratch_bytes_(scratch_bytes) {}

  std::string name() const override { return wire_->name(); }
  Device& device() override { return gpu_; }
  OpTracker& ops() override { return wire_->ops(); }

  std::vector<std::unique_ptr<BucketMemory>> allocate(
      std::span<const BucketShape> shapes) override {
    std::size_t most = 0;
    for (const auto& [count, slots, type, codec] : shapes) {
      if (!codec->leaves_alone(type)) most = std::max(most, codec->bytes(count));
    }
    reserve(encoded_, most);
    return Transport::allocate(shapes);
  }

  EventPtr run(const Header& header, Payload payload) override {
    if (auto* job = std::get_if<Reduction>(&payload)) return reduce(header, *job);
    const auto& arrays = std::get<Arrays>(payload);
    arrays.pre->block(stream());
    wire_->begin(stream(), header);
    wire_->move(stream(), arrays);
    return wire_->end(stream());
  }

  void abort(std::exception_ptr error) override { wire_->abort(std::move(error)); }
  void hold_back(Stream other) override { gpu_.record(stream())->block(other); }

 private:
  struct Scratch {
    std::shared_ptr<std::byte> memory;
    std::size_t bytes = 0;
  };

  Stream stream() const { return stream_.get(); }

  void reserve(Scratch& scratch, std::size_t bytes) {
    if (bytes <= scratch.bytes) return;
    if (scratch.memory) gpu_.record(stream())->synchronize();
    scratch = {gpu_.allocate(bytes), bytes};
  }

  EventPtr reduce(const Header& header, Reduction& job) {
    const Codec& codec = *job.codec;
    const std::size_t begin = job.begin();
    for (Span& span : job.spans) span.offset -= begin;
    std::byte* slots = job.memory->block().get() + begin * size_of(job.type);
    std::byte* buffer = codec.leaves_alone(job.type) ? slots : encoded_.memory.get();

    for (const EventPtr& event : job.pre) event->block(stream());
    codec.encode(job, gpu_, stream(), buffer);
    wire_->begin(stream(), header);
    if (codec.is_summed_by_wire(job)) {
      const auto sum = reduce_kernel(Buffer::type_for(*codec.number_type()), Operator::sum);
      wire_->move(stream(), Arrays::allreduce(buffer, job.count(), sum));
    } else {
      combine_in_order(job, buffer);
    }
    codec.decode(job, gpu_, stream(), buffer, slots);
    return wire_->end(stream());
  }

  // Takes the buffer through the scratch memory a chunk at a time. The wire needs equal slices, and
  // there is no room for padding in the buffer. So a chunk is whole stripes, each of one aligned
  // run of blocks for every rank, and what is left at the end travels in a padded copy.
  void combine_in_order(const Reduction& job, std::byte* buffer) {
    const std::size_t stripe = std::lcm(gpu_.alignment(), job.codec->block_bytes()) * ranks_;
    const std::size_t chunk = std::max<std::size_t>(scratch_bytes_ / stripe, 1) * stripe;
    reserve(received_, chunk + stripe);
    const std::size_t bytes = job.codec->bytes(job.count());
    const std::size_t whole = bytes / stripe * stripe;
    for (std::size_t done = 0; done < whole; done += chunk) {
      combine_chunk(job, buffer + done, std::min(chunk, whole - done) / ranks_);
    }
    if (whole == bytes) return;
    std::byte* tail = received_.memory.get() + chunk;
    gpu_.copy(stream(), tail, buffer + whole, bytes - whole);
    combine_chunk(job, tail, stripe / ranks_);
    gpu_.copy(stream(), buffer + whole, tail, bytes - whole);
  }

  // Each rank gets all ranks' values of its slice, combines them, and gives all the result.
  void combine_chunk(const Reduction& job, std::byte* chunk, std::size_t slice_bytes) {
    const Codec& codec = *job.codec;
    std::byte* received = received_.memory.get();
    std::vector<const void*> partials(ranks_);
    for (std::size_t rank = 0; rank < ranks_; ++rank)
      partials[rank] = received + rank * slice_bytes;
    wire_->move(stream(), {Pattern::all_to_all, slice_bytes, {chunk}, {received}});
    codec.combine(job, gpu_, stream(), partials, chunk + wire_->members().rank * slice_bytes,
                  slice_bytes / codec.block_bytes() * codec.block_values());
    wire_->move(stream(), Arrays::all_gather(chunk, slice_bytes, wire_->members()));
  }

  const std::unique_ptr<GpuWire> wire_;
  const std::size_t scratch_bytes_;
  const std::size_t ranks_ = wire_->members().size();
  Device& gpu_ = wire_->gpu();
  Scratch received_;
  Scratch encoded_;  // a bucket as it travels, if that differs. The stream handles one at a time.
  // Last, so that it drains before the rest is destroyed. A GPU may be steps behind the host, and
  // the peers need that work done.
  const std::shared_ptr<void> stream_ = gpu_.make_stream();
};

}  // namespace

std::unique_ptr<Transport> make_staged_transport(std::unique_ptr<GpuWire> wire,
                                                 std::size_t scratch_bytes) {
  return std::make_unique<StagedTransport>(std::move(wire), scratch_bytes);
}

}  // namespace brigade
