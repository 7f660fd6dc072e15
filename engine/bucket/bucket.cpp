#include "bucket/bucket.h"

#include <brigade/error.h>

#include <algorithm>
#include <utility>

namespace brigade {
namespace {

void remember(std::vector<Stream>& streams, Stream stream) {
  if (std::find(streams.begin(), streams.end(), stream) == streams.end()) streams.push_back(stream);
}

double microseconds_since(Clock::time_point start) {
  return std::chrono::duration<double, std::micro>(Clock::now() - start).count();
}

}  // namespace

Bucket::Bucket(std::size_t id, BucketPlan plan, Transport& transport,
               std::unique_ptr<BucketMemory> memory, Log log)
    : id_(id),
      plan_(std::move(plan)),
      transport_(&transport),
      memory_(std::move(memory)),
      leases_(fresh_leases()),
      log_(std::move(log)),
      entries_(plan_.slots.size()) {}

std::byte* Bucket::address(std::size_t slot) const {
  return memory_->block().get() + range_of(slot).offset;
}

ByteRange Bucket::range_of(std::size_t slot) const {
  const std::size_t width = size_of(plan_.type);
  return {plan_.slots[slot].offset * width, plan_.slots[slot].count * width};
}

std::shared_ptr<Leases> Bucket::fresh_leases() const {
  return std::make_shared<Leases>(memory_->block(), plan_.shape().bytes(), plan_.device);
}

void Bucket::add(std::size_t slot, Gradient gradient) {
  if (state_ != State::collecting) {
    throw UsageError(cat("bucket ", id_, " is full, with ", added_, " of ", entries_.size(),
                         " tensors, so nothing can be added to it."));
  }
  if (slot >= entries_.size() || has(slot)) {
    throw UsageError(cat("bucket ", id_, ", with ", added_, " of ", entries_.size(),
                         " tensors, has no free slot ", slot, "."));
  }
  if (gradient.data != nullptr) remember(streams_, gradient.stream);
  entries_[slot].added = true;
  entries_[slot].gradient = std::move(gradient);
  if (++added_ == entries_.size()) state_ = State::full;
}

void Bucket::launch(const LaunchSettings& settings) {
  if (state_ != State::full) {
    throw UsageError(cat("bucket ", id_, " cannot be launched: it holds ", added_, " of ",
                         entries_.size(), " tensors",
                         state_ == State::collecting ? "." : ", and has been launched already."));
  }
  launched_at_ = Clock::now();
  retire_if_leased();

  local_ = reduced_ = {};
  if (settings.eps) {
    local_ = {device().allocate_statistics(entries_.size()), *settings.eps};
    reduced_ = {device().allocate_statistics(entries_.size()), *settings.eps};
  }
  Reduction job = reduction(0, settings);
  job.local = local_;
  job.spans.reserve(entries_.size());
  for (std::size_t slot = 0; slot < entries_.size(); ++slot) {
    job.spans.push_back(
        {entries_[slot].gradient.data, plan_.slots[slot].offset, plan_.slots[slot].count});
  }
  for (Stream stream : streams_) remember(consumers_, stream);
  for (Stream stream : consumers_) job.pre.push_back(device().record(stream));
  consumers_.clear();

  post_ = settings.reduce ? settings.reduce(std::move(job)) : transport_->reduce(std::move(job));
  state_ = State::launched;
  if (log_.shows(LogLevel::debug)) {
    log_.debug("bucket ", id_, " launched: ", entries_.size(), " tensors, ",
               describe_bytes(plan_.shape().bytes()), " of ", name_of(plan_.type), " as ",
               name_of(plan_.wire), ", ", microseconds_since(launched_at_), " us in the caller");
  }
}

bool Bucket::poll() {
  if (state_ == State::launched) {
    if (!post_->done()) transport_->progress();
    if (post_->done()) finished();
  }
  return state_ >= State::done;
}

void Bucket::wait(Stream consumer) {
  if (state_ < State::launched) {
    throw UsageError(cat("bucket ", id_, " has not been launched: it holds ", added_, " of ",
                         entries_.size(), " tensors."));
  }
  post_->block(consumer);
  remember(consumers_, consumer);
  if (state_ != State::launched) return;
  // Allocators hand memory back to the stream that made it, so that must wait too.
  for (Stream stream : streams_) {
    if (stream != consumer) post_->block(stream);
  }
  finished();
}

void Bucket::release() {
  state_ = State::released;
  for (Entry& entry : entries_) {
    if (const auto gradient = std::exchange(entry.gradient, {}); gradient.release)
      gradient.release();
  }
}

void Bucket::reset() {
  for (Entry& entry : entries_) entry.added = false;
  added_ = 0;
  streams_.clear();
  state_ = State::collecting;
}

void Bucket::reduce_again(std::size_t slot, const LaunchSettings& settings, Stream stream) {
  Reduction job = reduction(slot, settings);
  job.spans = {{address(slot), plan_.slots[slot].offset, plan_.slots[slot].count}};
  job.pre = {device().record(stream)};
  post_ = transport_->reduce(std::move(job));
}

Lease Bucket::lease(std::size_t slot) {
  Lease lease = entries_[slot].lease.lock();
  if (!lease) entries_[slot].lease = lease = leases_->lease(range_of(slot));
  return lease;
}

void Bucket::vacate() {
  try {
    if (!post_ || post_->done()) leases_->retire();
  } catch (const std::exception&) {
    // The reduction failed, so a peer or a network may still be using the memory.
  }
}

Reduction Bucket::reduction(std::size_t first_slot, const LaunchSettings& settings) const {
  Reduction job{memory_.get(), id_,        first_slot,          {},
                plan_.type,    plan_.wire, settings.accumulate, settings.divisor};
  if (reduced_.table) {
    job.reduced = {{reduced_.table, reduced_.table.get() + first_slot}, reduced_.eps};
  }
  return job;
}

// A lease on a slot whose new gradient is elsewhere means that someone has kept an old result.
void Bucket::retire_if_leased() {
  bool stale = false;
  for (std::size_t slot = 0; slot < entries_.size(); ++slot) {
    stale |= !entries_[slot].lease.expired() && plan_.slots[slot].count > 0 &&
             entries_[slot].gradient.data != address(slot);
  }
  if (!stale) return;
  log_.debug("bucket ", id_, " moves to fresh memory, as an earlier gradient is still in use");
  memory_->retire(leases_->ranges());
  std::exchange(leases_, fresh_leases())->retire();
  for (Entry& entry : entries_) entry.lease.reset();
}

void Bucket::finished() {
  state_ = State::done;
  if (log_.shows(LogLevel::debug)) {
    log_.debug("bucket ", id_, " handed back ", microseconds_since(launched_at_),
               " us after its launch");
  }
}

}  // namespace brigade
