#include "bucket/reducer.h"

#include <algorithm>
#include <unordered_set>
#include <utility>

#include "bucket/saved_plan.h"

namespace brigade {
namespace {

// Sizes in bytes, padding included, then stay far from overflow.
constexpr std::size_t most_elements = std::size_t{1} << 44;

// A rank that abandons a round has an error to report, and its peers may be stuck in a collective
// that it will never make. So it waits for them this long at most.
constexpr std::chrono::seconds abandon_grace{60};

std::vector<TensorEntry> checked(std::vector<TensorEntry> tensors, const Options& options) {
  BucketReducer::check(tensors, options);
  return tensors;
}

std::vector<std::string> names_of(std::span<const TensorEntry> tensors) {
  std::vector<std::string> names;
  for (const TensorEntry& tensor : tensors) names.push_back(tensor.name);
  return names;
}

void release(const Gradient& gradient) {
  if (gradient.release) gradient.release();
}

}  // namespace

void BucketReducer::check(std::span<const TensorEntry> tensors, const Options& options) {
  if (tensors.empty()) throw UsageError("a reducer needs at least one tensor.");
  std::unordered_set<std::string_view> names;
  for (const TensorEntry& tensor : tensors) {
    if (!names.insert(tensor.name).second) {
      throw UsageError(cat("two tensors are named \"", tensor.name,
                           "\". Ranks match tensors by name, so each needs its own."));
    }
    if (tensor.count > most_elements) {
      throw UsageError(cat("tensor ", tensor.name, " has ", tensor.count,
                           " elements, and the limit is ", most_elements, "."));
    }
  }
  if (options.statistics_eps && !(*options.statistics_eps >= 0)) {
    throw UsageError(cat("statistics_eps must be 0 or more, not ", *options.statistics_eps, "."));
  }
  check_cuts(options, tensors.size());
  if (options.plan) unfold_plan(*options.plan, tensors);
}

BucketReducer::BucketReducer(std::shared_ptr<Channel> channel, std::vector<TensorEntry> tensors,
                             Options options)
    : channel_(std::move(channel)),
      tensors_(checked(std::move(tensors), options)),
      options_(std::move(options)),
      shown_(channel_->members(), names_of(tensors_)),
      index_(*channel_, tensors_, options_),
      settings_{options_.average ? channel_->members().size() : 1, options_.accumulate,
                options_.statistics_eps},
      replanned_(options_.bucket_splits.has_value()),
      progress_(tensors_.size()),
      streams_(tensors_.size()),
      flags_(tensors_.size() + (channel_->members().size() + 7) / 8 + 1 + Channel::stamp_bytes) {
  plan_first();
}

BucketReducer::~BucketReducer() {
  if (phase_ == Phase::idle || phase_ == Phase::broken) return;
  break_down(std::make_exception_ptr(Error("its reducer was destroyed in the middle of a round")));
}

// Any failure past the checks on arguments leaves this rank out of step with its peers for good.
template <class Step>
auto BucketReducer::guarded(const Step& step) {
  if (phase_ == Phase::broken) std::rethrow_exception(error_);
  try {
    return step();
  } catch (const std::exception&) {
    break_down(std::current_exception());
    throw;
  }
}

void BucketReducer::break_down(const std::exception_ptr& error) {
  phase_ = Phase::broken;
  error_ = error;
  channel_->abort(error);
  for (Bucket& bucket : layout_->buckets()) bucket.release();
  for (const auto& [tensor, gradient] : std::exchange(late_, {})) release(gradient);
}

SlotRef BucketReducer::checked_place(std::size_t tensor) const {
  if (phase_ == Phase::broken) std::rethrow_exception(error_);
  if (tensor >= tensors_.size()) {
    throw UsageError(cat("tensor ", tensor, " is not in the plan, which has the tensors 0 to ",
                         tensors_.size() - 1, "."));
  }
  const SlotRef place = layout_->place(tensor);
  if (place.bucket == nullptr) {
    throw UsageError(cat("tensor ", tensors_[tensor].name, " is not in the plan."));
  }
  return place;
}

SlotRef BucketReducer::checked_place(std::size_t tensor, const Gradient& gradient) const {
  const SlotRef place = checked_place(tensor);
  const TensorEntry& spec = tensors_[tensor];
  if (gradient.count != spec.count || gradient.type != spec.type) {
    throw UsageError(cat("the gradient of ", spec.name, " is ", gradient.count, " x ",
                         name_of(gradient.type), ", but the plan has ", spec.count, " x ",
                         name_of(spec.type), "."));
  }
  if (gradient.data == nullptr && spec.count > 0) {
    throw UsageError(cat("the gradient of ", spec.name, " is a null pointer. If this rank has ",
                         "none, leave the tensor out of the round."));
  }
  if (gradient.stream != nullptr && spec.device.kind == DeviceId::Kind::host) {
    throw UsageError(cat("the gradient of ", spec.name, " comes with a stream, but the plan has ",
                         "that tensor on the host."));
  }
  const DeviceId found =
      spec.count > 0 ? place.bucket->device().locate(gradient.data) : spec.device;
  if (found != spec.device) {
    throw UsageError(cat("the gradient of ", spec.name, " is on ", name_of(found),
                         ", but the plan has that tensor on ", name_of(spec.device),
                         ". Make it there, or describe the tensor as it is."));
  }
  return place;
}

void BucketReducer::open() {
  if (phase_ != Phase::idle) return;
  phase_ = Phase::open;
  shown_.open();
  previous_.reset();
  for (Bucket& bucket : layout_->buckets()) bucket.reset();
  std::fill(progress_.begin(), progress_.end(), Progress::none);
  std::fill(flags_.begin(), flags_.end(), 0);
  arrivals_.clear();
  late_statistics_.clear();
  launched_ = released_ = 0;
  typical_ = true;
  stopwatch_.start(tensors_.size());
}

void* BucketReducer::slot(std::size_t tensor) { return checked_place(tensor).address(); }

void BucketReducer::accumulate(std::size_t tensor, Gradient gradient) {
  const SlotRef place = checked_place(tensor, gradient);
  open();
  if (progress_[tensor] == Progress::ready) {
    if (gradient.data == place.address() && gradient.count > 0) {
      throw UsageError(cat(tensors_[tensor].name, " is ready, so its slot must be left alone."));
    }
    note(tensor, Note::late);
    late_.emplace_back(tensor, std::move(gradient));
    return;
  }
  note(tensor, Note::used);
  Stream stream = gradient.stream;
  guarded([&] {
    follow_last_use(tensor, gradient.stream);
    add_into_slot(place, std::move(gradient), progress_[tensor] == Progress::none);
  });
  streams_[tensor] = stream;
  progress_[tensor] = Progress::accumulating;
}

void BucketReducer::ready(std::size_t tensor, Gradient gradient) {
  const SlotRef place = checked_place(tensor, gradient);
  open();
  if (progress_[tensor] == Progress::ready) {
    throw UsageError(cat(tensors_[tensor].name, " is already in bucket ", place.bucket->id(),
                         ". Call finish() to end the round, or accumulate() to add to it."));
  }
  note(tensor, Note::used);
  arrivals_.push_back(tensor);
  guarded([&] {
    stopwatch_.pause_at(tensor, place.bucket->device(), gradient.stream);
    if (progress_[tensor] == Progress::accumulating) {
      follow_last_use(tensor, gradient.stream);
      Gradient total{place.address(), gradient.count, gradient.type, gradient.stream};
      add_into_slot(place, std::exchange(gradient, total), false);
    }
    progress_[tensor] = Progress::ready;
    shown_.ready(tensor);
    place.bucket->add(place.slot, std::move(gradient));
    advance();
    stopwatch_.resume();
  });
}

void* BucketReducer::wait(std::size_t tensor, const Consumers& consumers) {
  const SlotRef place = checked_place(tensor);
  if (phase_ == Phase::idle) {
    throw UsageError(cat("cannot wait for ", tensors_[tensor].name, ": no round is open."));
  }
  if (place.bucket->id() >= launched_) {
    const Bucket& next = layout_->buckets()[launched_];
    std::size_t slot = 0;
    while (next.has(slot)) ++slot;
    throw UsageError(cat("cannot wait for ", tensors_[tensor].name, " in bucket ",
                         place.bucket->id(), ", because bucket ", next.id(), " still lacks ",
                         tensors_[next.plan().slots[slot].tensor].name,
                         ". Mark that ready, or call finish()."));
  }
  guarded([&] {
    place.bucket->wait(consumers(tensors_[tensor].device));
    advance();
  });
  return place.address();
}

void BucketReducer::note(std::size_t tensor, Note note) {
  open();
  flags_[index_.shared_index(tensor)] |= note;
}

void BucketReducer::note(RoundFlag flag) {
  open();
  flags_[round_flags_at()] |= static_cast<std::uint8_t>(flag);
}

bool BucketReducer::agreed(std::size_t tensor, Note note) const {
  return (flags_[index_.shared_index(tensor)] & note) != 0;
}

// Before `stream` writes to a slot, it must follow whoever last added to it or read it.
void BucketReducer::follow_last_use(std::size_t tensor, Stream stream) {
  Bucket& bucket = *layout_->place(tensor).bucket;
  const bool added = progress_[tensor] == Progress::accumulating;
  for (Stream last : added ? std::span<const Stream>(&streams_[tensor], 1) : bucket.consumers()) {
    if (last != stream) bucket.device().record(last)->block(stream);
  }
}

bool BucketReducer::agreed_of_any(Note note) const {
  const auto tensors = std::span(flags_).first(tensors_.size());
  return std::any_of(tensors.begin(), tensors.end(), [&](auto flag) { return (flag & note) != 0; });
}

void BucketReducer::postpone_replan() {
  open();
  typical_ = false;
}

// Runs on the gradient's stream. A gradient that is the slot itself is there already.
void BucketReducer::add_into_slot(SlotRef place, Gradient gradient, bool first) {
  Device& device = place.bucket->device();
  std::byte* slot = place.address();
  if (gradient.data != slot && first) {
    device.copy(gradient.stream, slot, gradient.data, gradient.count * size_of(gradient.type));
  } else if (gradient.data != slot) {
    device.sum(gradient.stream, {{slot, gradient.data}, slot, gradient.type, gradient.count});
  }
  release(gradient);
}

// Frees what it can, then launches what is due.
void BucketReducer::advance(bool closing) {
  const auto buckets = layout_->buckets();
  while (true) {
    while (released_ < launched_ && buckets[released_].poll()) buckets[released_++].release();
    if (launched_ == buckets.size() || buckets[launched_].state() != Bucket::State::full) return;
    if (hold_ && !closing && buckets[launched_].plan().device.kind == DeviceId::Kind::cuda) return;
    shown_.launch(launched_);
    buckets[launched_].launch(settings_);
    ++launched_;
  }
}

std::span<std::uint8_t, Channel::stamp_bytes> BucketReducer::stamp() {
  return std::span(flags_).last<Channel::stamp_bytes>();
}

void BucketReducer::flush(bool abandon) {
  guarded([&] {
    open();
    stopwatch_.stop();
    for (Bucket& bucket : layout_->buckets().subspan(launched_)) {
      for (std::size_t slot = 0; slot < bucket.plan().slots.size(); ++slot) {
        if (bucket.has(slot)) continue;
        const std::size_t tensor = bucket.plan().slots[slot].tensor;
        const bool held = progress_[tensor] == Progress::accumulating;
        bucket.add(slot,
                   {.data = held ? bucket.address(slot) : nullptr, .stream = streams_[tensor]});
      }
    }
    advance(true);
    channel_->stamp(stamp());
    const int rank = channel_->members().rank;
    if (abandon) flags_[tensors_.size() + rank / 8] |= 1U << (rank % 8);
    abandoning_ = abandon;
    agreement_ = channel_->host().allreduce_or(flags_);
    phase_ = Phase::flushed;
  });
}

void BucketReducer::fence(const Consumers& consumers) {
  guarded([&] {
    for (Bucket& bucket : layout_->buckets()) {
      const DeviceId device = bucket.plan().device;
      if (device.kind != DeviceId::Kind::host) bucket.wait(consumers(device));
    }
  });
}

std::vector<int> BucketReducer::finish(const Consumers& consumers) {
  if (phase_ != Phase::flushed) flush();
  return guarded([&] {
    await_agreement();
    channel_->verify(stamp());
    for (Bucket& bucket : layout_->buckets()) {
      bucket.wait(consumers(bucket.plan().device));
      if (bucket.id() >= released_) bucket.release();
    }
    reduce_late(consumers);

    std::vector<int> failed_ranks;
    for (int rank = 0; rank < channel_->members().size(); ++rank) {
      if ((flags_[tensors_.size() + rank / 8] >> (rank % 8) & 1U) != 0)
        failed_ranks.push_back(rank);
    }
    learn_from_round(typical_ && failed_ranks.empty() &&
                     !agreed_flags().has(RoundFlag::in_forward));
    phase_ = Phase::idle;
    shown_.close();
    return failed_ranks;
  });
}

void BucketReducer::await_agreement() {
  if (!abandoning_) return agreement_->synchronize();
  // This starts no thread, since the round may have failed for want of memory.
  const Membership& members = channel_->members();
  WaitPolicy wait_policy = members.wait_policy;
  wait_policy.timeout = abandon_grace;
  Fault fault;
  wait_until(
      [&] {
        channel_->host().progress();
        return agreement_->done();
      },
      [&] {
        return cat(members.describe(members.rank),
                   " abandoned a round, and its peers did not reach the end of it");
      },
      wait_policy, fault);
}

RoundAborted BucketReducer::aborted_by(std::span<const int> ranks) const {
  return RoundAborted(cat("backward failed on ", channel_->members().describe(ranks),
                          ", so this step's gradients are incomplete. See the error there; to go ",
                          "on, clear the gradients."));
}

// The slot holds the mean so far. As many ranks as the divisor keep that and the others start from
// zero, so once each has added its late part, a second reduction gives the whole mean.
void BucketReducer::reduce_late(const Consumers& consumers) {
  std::vector<SlotRef> places;
  for (Bucket& bucket : layout_->buckets()) {
    for (std::size_t slot = 0; slot < bucket.plan().slots.size(); ++slot) {
      const Slot& planned = bucket.plan().slots[slot];
      if (!agreed(planned.tensor, Note::late)) continue;
      places.push_back({&bucket, slot});
      if (channel_->members().rank < settings_.divisor) continue;
      bucket.device().zero(consumers(bucket.plan().device), bucket.address(slot),
                           planned.count * size_of(bucket.plan().type));
    }
  }
  for (auto& [tensor, gradient] : std::exchange(late_, {})) {
    const SlotRef place = layout_->place(tensor);
    Device& device = place.bucket->device();
    Stream consumer = consumers(device.id());
    device.record(consumer)->block(gradient.stream);
    Stream producer = gradient.stream;
    if (settings_.eps) {
      const auto& table =
          late_statistics_.emplace_back(tensor, device.allocate_statistics(1)).second;
      device.measure(
          producer, {{{gradient.data, 0, gradient.count}}, gradient.type, {table, *settings_.eps}});
    }
    add_into_slot(place, std::move(gradient), false);
    device.record(producer)->block(consumer);
  }
  for (const auto& [bucket, slot] : places) {
    bucket->reduce_again(slot, settings_, consumers(bucket->plan().device));
  }
  for (const auto& [bucket, slot] : places) bucket->wait(consumers(bucket->plan().device));
}

}  // namespace brigade
