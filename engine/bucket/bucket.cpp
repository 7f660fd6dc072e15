#include "bucket/bucket.h"

#include <algorithm>
#include <utility>

namespace brigade {
namespace {

double microseconds_since(Clock::time_point start) {
  return std::chrono::duration<double, std::micro>(Clock::now() - start).count();
}

}  // namespace

void remember(std::vector<Stream>& streams, Stream stream) {
  if (std::ranges::find(streams, stream) == streams.end()) streams.push_back(stream);
}

Bucket::Bucket(std::size_t id, BucketPlan plan, Transport& transport,
               std::unique_ptr<BucketMemory> memory, Log log)
    : id_(id),
      plan_(std::move(plan)),
      transport_(&transport),
      memory_(std::move(memory)),
      slot_leases_(plan_.slots.size()),
      log_(std::move(log)) {}

std::byte* Bucket::address(std::size_t slot) const {
  return memory_->block().get() + range_of(slot).offset;
}

ByteRange Bucket::range_of(std::size_t slot) const {
  const std::size_t width = size_of(plan_.type);
  return {plan_.slots[slot].offset * width, plan_.slots[slot].count * width};
}

std::span<const Stream> Bucket::readers() {
  if (leases_) {
    for (Stream stream : leases_->take_readers()) remember(readers_, stream);
  }
  return readers_;
}

Lease Bucket::lease(std::size_t slot) {
  if (!leases_)
    leases_ = std::make_shared<Leases>(memory_->block(), plan_.shape().bytes(), plan_.device);
  Lease lease = slot_leases_[slot].lock();
  if (!lease) slot_leases_[slot] = lease = leases_->lease(range_of(slot));
  return lease;
}

void Bucket::vacate() {
  try {
    if (leases_ && (!post_ || post_->done())) leases_->retire();
  } catch (const std::exception&) {
    // The reduction failed, so a peer or a network may still be using the memory.
  }
}

// A slot that is still leased, while its new gradient lies elsewhere, holds an old result that the
// caller has kept. Reducing into it would overwrite that. So the old memory stays with the leases,
// and the bucket continues in fresh memory.
void Bucket::move_if_leased(std::span<const Span> gradients) {
  bool kept = false;
  for (std::size_t slot = 0; slot < gradients.size(); ++slot) {
    kept |= !slot_leases_[slot].expired() && gradients[slot].count > 0 &&
            gradients[slot].source != address(slot);
  }
  if (!kept) return;
  log_.debug("bucket ", id_, " moves to fresh memory, as an earlier gradient is still in use");
  memory_->retire(leases_->ranges());
  std::exchange(leases_, nullptr)->retire();
  std::ranges::fill(slot_leases_, std::weak_ptr<void>());
}

BucketOp::BucketOp(Bucket& bucket, std::vector<Span> gradients, std::vector<Stream> producers,
                   const LaunchSettings& settings)
    : bucket_(&bucket), producers_(std::move(producers)) {
  const BucketPlan& plan = bucket.plan();
  if (bucket.log_.shows(LogLevel::debug)) launched_at_ = Clock::now();
  bucket.move_if_leased(gradients);
  bucket.memory_->block();  // here, since a transport may ask for it on another thread
  if (settings.eps) {
    for (Readings* readings : {&local, &reduced}) {
      *readings = {bucket.device().allocate_statistics(plan.slots.size()), *settings.eps,
                   settings.eps_factor};
    }
  }
  Reduction job = reduction(0, std::move(gradients), settings);
  job.local = local;
  // The pre events: the gradients must be complete, and the last results no longer being read.
  for (Stream stream : producers_) remember(bucket.readers_, stream);
  for (Stream stream : bucket.readers()) job.pre.push_back(bucket.device().record(stream));
  bucket.readers_.clear();

  start(std::move(job), settings.reduce);
  if (!bucket.log_.shows(LogLevel::debug)) return;
  bucket.log_.debug("bucket ", bucket.id(), " launched: ", plan.slots.size(), " tensors, ",
                    describe_bytes(plan.shape().bytes()), " of ", name_of(plan.type), " as ",
                    plan.codec->name(), ", ", microseconds_since(launched_at_),
                    " us in the caller");
}

bool BucketOp::poll() {
  if (!done_ && !post()->done()) {
    const Communicating communicating;
    bucket_->transport_->progress();
  }
  if (!done_ && post()->done()) mark_done();
  return done_;
}

void BucketOp::wait(Stream reader) {
  post()->block(reader);
  remember(bucket_->readers_, reader);
  if (done_) return;
  // The gradients are freed next. Allocators hand memory back to the stream that made it, so that
  // stream must wait too.
  for (Stream stream : producers_) {
    if (stream != reader) post()->block(stream);
  }
  mark_done();
}

void BucketOp::reduce_again(std::size_t slot, const LaunchSettings& settings, Stream stream) {
  const Slot& planned = bucket_->plan().slots[slot];
  Reduction job =
      reduction(slot, {{bucket_->address(slot), planned.offset, planned.count}}, settings);
  job.pre = {bucket_->device().record(stream)};
  start(std::move(job), {});
}

void BucketOp::start(Reduction job, const std::function<EventPtr(Reduction)>& reduce) {
  const Header header = job.header();
  bucket_->post_ =
      reduce ? reduce(std::move(job)) : bucket_->transport_->run(header, std::move(job));
}

Reduction BucketOp::reduction(std::size_t first_slot, std::vector<Span> spans,
                              const LaunchSettings& settings) const {
  const BucketPlan& plan = bucket_->plan();
  Reduction job{bucket_->memory_.get(), bucket_->id(),   first_slot,
                std::move(spans),       plan.type,       plan.codec,
                settings.accumulate,    settings.divisor};
  if (reduced.table) job.reduced = {reduced.at(first_slot), reduced.eps, reduced.eps_factor};
  return job;
}

void BucketOp::mark_done() {
  done_ = true;
  producers_ = std::vector<Stream>();  // so that the next launch reuses its memory
  if (!bucket_->log_.shows(LogLevel::debug)) return;
  bucket_->log_.debug("bucket ", bucket_->id(), " handed back ", microseconds_since(launched_at_),
                      " us after its launch");
}

}  // namespace brigade
