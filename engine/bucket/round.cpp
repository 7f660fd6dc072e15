#include "bucket/round.h"

#include <utility>

namespace brigade {
namespace {

// A rank that abandons a round has an error to report, and its peers may be stuck in a collective
// that it will never make. So it waits for them this long at most.
constexpr std::chrono::seconds abandon_grace{60};

// Runs on the gradient's stream, and releases it. A gradient that is the slot is there already.
void add_into(SlotRef slot, const Gradient& gradient, bool first) {
  Device& device = slot.bucket->device();
  std::byte* sum = slot.address();
  if (gradient.data != sum && first) {
    device.copy(gradient.stream, sum, gradient.data, gradient.count * size_of(gradient.type));
  } else if (gradient.data != sum) {
    device.sum(gradient.stream, {{sum, gradient.data}, sum, gradient.type, gradient.count});
  }
  if (gradient.release) gradient.release();
}

LaunchSettings settings_for(RoundConfig& config, const Options& options, int ranks) {
  return {config.divisor.value_or(options.average ? ranks : 1), options.accumulate,
          config.eps ? config.eps : options.statistics_eps, config.eps_factor,
          std::move(config.reduce)};
}

}  // namespace

Round::Round(BucketReducer& reducer, RoundConfig config)
    : reducer_(reducer),
      channel_(*reducer.channel_),
      settings_(settings_for(config, reducer.planner_.options(), channel_.members().size())),
      hold_gpu_buckets_(std::move(config.hold_gpu_buckets)),
      profiler_(config.profiler),
      result_{reducer.planner_.layout(),
              {reducer.index_, channel_.members().size(), config.extra_flag_bytes},
              settings_.divisor},
      buckets_(result_.layout->buckets()),
      entries_(reducer.tensors_.size()) {
  // Now, since taking GPU memory waits for the streams. Later they may be in a collective of the
  // backward's own, which a failed peer would never join.
  reducer.reserve();
  result_.statistics.names = {reducer.index_, &reducer.index_->names};
  result_.statistics.follow_up = config.follow_up;
  if (settings_.eps) result_.statistics.entries.resize(entries_.size());
  arrivals_.reserve(entries_.size());
  ops_.reserve(buckets_.size());
  if (config.timed || reducer.planner_.wants_times()) stopwatch_.emplace(entries_.size());
  reducer.view_.open(config.step);
}

Round::~Round() {
  if (state_ == State::over) return;
  abort_channel(
      std::make_exception_ptr(Error("its reducer was destroyed in the middle of a round")));
}

template <class Step>
void Round::guarded(const Step& step) {
  channel_.check();
  try {
    step();
  } catch (const std::exception&) {
    abort_channel(std::current_exception());
    throw;
  }
}

// After the abort no transport reads the gradients any more, or their streams wait for it.
void Round::abort_channel(const std::exception_ptr& error) {
  state_ = State::over;
  channel_.abort(error);
  for (Bucket& bucket : buckets_) {
    try {
      for (const Slot& slot : bucket.plan().slots) {
        const Gradient& gradient = entries_[slot.tensor].gradient;
        if (gradient.release) bucket.transport().hold_back(gradient.stream);
      }
    } catch (const Error&) {
      // The GPU has failed too, and the caller is about to hear of the first failure.
    }
    release(bucket);
  }
  for (const auto& [tensor, gradient] : std::exchange(late_, {})) {
    if (gradient.release) gradient.release();
  }
}

void Round::ready(std::size_t tensor, Gradient gradient) {
  const SlotRef slot = reducer_.slot(tensor, gradient);
  Entry& entry = entries_[tensor];
  if (entry.status == Entry::Status::ready) {
    throw UsageError(cat(reducer_.tensors_[tensor].name, " is already in bucket ",
                         slot.bucket->id(),
                         ". Call finish() to end the round, or accumulate() to add to it."));
  }
  guarded([&] {
    if (stopwatch_) stopwatch_->pause_at(tensor, slot.bucket->device(), gradient.stream);
    entry.missed = slot.bucket->id() < ops_.size();
    if (entry.missed) {
      late_.emplace_back(tensor, std::move(gradient));
    } else if (entry.status == Entry::Status::accumulating) {
      add_to_sum(tensor, slot, gradient);
    } else {
      entry.gradient = std::move(gradient);
    }
    entry.status = Entry::Status::ready;
    arrivals_.push_back(tensor);
    reducer_.view_.ready(tensor);
    advance();
    if (stopwatch_) stopwatch_->resume();
  });
}

void Round::accumulate(std::size_t tensor, Gradient gradient) {
  const SlotRef slot = reducer_.slot(tensor, gradient);
  if (entries_[tensor].status != Entry::Status::ready) {
    return guarded([&] { add_to_sum(tensor, slot, gradient); });
  }
  if (gradient.data == slot.address() && gradient.count > 0) {
    throw UsageError(
        cat(reducer_.tensors_[tensor].name, " is ready, so its slot must be left alone."));
  }
  late_.emplace_back(tensor, std::move(gradient));
}

// The parts of a gradient are added up in its slot, and the bucket then reduces that in place.
void Round::add_to_sum(std::size_t tensor, SlotRef slot, const Gradient& gradient) {
  Entry& entry = entries_[tensor];
  const bool first = entry.status == Entry::Status::absent;
  // This stream must follow whoever last read the slot, or added to it.
  const std::span<const Stream> adder(&entry.gradient.stream, 1);
  for (Stream last : first ? slot.bucket->readers() : adder) {
    if (last != gradient.stream) slot.bucket->device().record(last)->block(gradient.stream);
  }
  add_into(slot, gradient, first);
  entry = {Entry::Status::accumulating, {.data = slot.address(), .stream = gradient.stream}};
}

// Hands back the gradients of the buckets that are done, and launches those that are due. A bucket
// is due when all before it have left, and it is full or the round is closing.
void Round::advance() {
  while (true) {
    while (released_ < ops_.size() && ops_[released_].poll()) release(buckets_[released_++]);
    if (has_launched_all()) return;
    Bucket& next = buckets_[ops_.size()];
    const auto& slots = next.plan().slots;
    while (filled_ < slots.size() &&
           entries_[slots[filled_].tensor].status == Entry::Status::ready) {
      ++filled_;
    }
    const auto held = [&] {
      return next.plan().device.kind == DeviceId::Kind::cuda && hold_gpu_buckets_ &&
             hold_gpu_buckets_();
    };
    if (state_ == State::open && (filled_ < slots.size() || held())) return;
    launch(next);
  }
}

void Round::reduce_in_place(std::size_t tensor) {
  const SlotRef slot = reducer_.slot(tensor);
  if (slot.bucket->id() >= ops_.size()) entries_[tensor].gradient.data = slot.address();
}

void Round::launch_early() {
  guarded([&] {
    while (!has_launched_all()) launch(buckets_[ops_.size()]);
  });
}

void Round::launch(Bucket& bucket) {
  const trace::Range range("brigade::launch", profiler_);
  const Communicating communicating;
  std::vector<Span> gradients;
  std::vector<Stream> producers;
  gradients.reserve(bucket.plan().slots.size());
  for (const Slot& slot : bucket.plan().slots) {
    const Gradient& gradient = entries_[slot.tensor].gradient;
    gradients.push_back({gradient.data, slot.offset, slot.count});
    if (gradient.data != nullptr) remember(producers, gradient.stream);
  }
  reducer_.view_.launch(bucket.id());
  ops_.emplace_back(bucket, std::move(gradients), std::move(producers), settings_);
  filled_ = 0;
}

void Round::release(const Bucket& bucket) {
  for (const Slot& slot : bucket.plan().slots) {
    if (const auto call = std::exchange(entries_[slot.tensor].gradient.release, nullptr)) call();
  }
}

void* Round::wait(std::size_t tensor, const Readers& readers) {
  const SlotRef slot = reducer_.slot(tensor);
  const auto& tensors = reducer_.tensors_;
  if (slot.bucket->id() >= ops_.size()) {
    const Bucket& next = buckets_[ops_.size()];
    if (filled_ == next.plan().slots.size()) {
      throw UsageError(cat("bucket ", next.id(), " is held until the close. Call finish()."));
    }
    throw UsageError(cat("cannot wait for ", tensors[tensor].name, " in bucket ", slot.bucket->id(),
                         ", because bucket ", next.id(), " still lacks ",
                         tensors[next.plan().slots[filled_].tensor].name,
                         ". Mark that ready, or call finish()."));
  }
  guarded([&] {
    const trace::Range range("brigade::wait", profiler_);
    ops_[slot.bucket->id()].wait(readers(tensors[tensor].device));
    advance();
  });
  return slot.address();
}

void Round::flush(bool abandon) {
  guarded([&] {
    state_ = abandon ? State::abandoned : State::flushed;
    if (stopwatch_) result_.seconds = stopwatch_->stop();
    advance();
    write_flags();
    channel_.write_op_digest(flags().op_digest());
    const auto bytes = flags().bytes();
    flags_exchanged_ =
        channel_.host().run({OpKind::allreduce_or, bytes.size()}, Arrays::bitwise_or(bytes));
  });
}

// The entries, the late parts and the state are this rank's record. The flags only report it.
void Round::write_flags() {
  for (std::size_t tensor = 0; tensor < entries_.size(); ++tensor) {
    if (entries_[tensor].status != Entry::Status::absent) flags().set(tensor, GradFlag::used);
  }
  for (const auto& [tensor, gradient] : late_) flags().set(tensor, GradFlag::late);
  if (state_ == State::abandoned) flags().set_failed(channel_.members().rank);
}

void Round::fence(const Readers& readers) {
  guarded([&] {
    for (const Bucket& bucket : buckets_) {
      const DeviceId device = bucket.plan().device;
      if (device.kind != DeviceId::Kind::host) ops_[bucket.id()].wait(readers(device));
    }
  });
}

RoundResult Round::finish(const Readers& readers) {
  if (state_ == State::open) flush();
  guarded([&] {
    wait_for_peers(readers);
    if (flags().any_tensor_has(GradFlag::late)) reduce_late(readers);
    if (settings_.eps) collect_statistics();
    // Only what all ranks know decides this, so they plan together.
    if (flags().is_joint_step() && !result_.statistics.follow_up) {
      reducer_.planner_.learn(std::move(arrivals_), result_.seconds, settings_);
    }
  });
  state_ = State::over;
  reducer_.view_.close();
  return std::move(result_);
}

void Round::wait_for_peers(const Readers& readers) {
  const trace::Range range("brigade::wait", profiler_);
  wait_for_flags();
  channel_.check_op_digest(flags().op_digest());
  for (const Bucket& bucket : buckets_) {
    ops_[bucket.id()].wait(readers(bucket.plan().device));
    if (bucket.id() >= released_) release(bucket);
  }
}

void Round::wait_for_flags() {
  const Membership& members = channel_.members();
  if (state_ != State::abandoned || members.wait_policy.timeout.now() <= abandon_grace) {
    return flags_exchanged_->synchronize();
  }
  try {
    flags_exchanged_->synchronize(abandon_grace);
  } catch (const TimeoutError& error) {
    throw TimeoutError(cat(members.describe(members.rank), " abandoned a round, and its peers did ",
                           "not reach the end of it: ", error.what()));
  }
}

// A slot with late parts holds M, the sum of the earlier parts over the divisor D. If D ranks keep
// M there, the others clear it, and each adds its late parts, then the slots sum to D x M plus all
// late parts. So reducing them once more gives the whole result.
void Round::reduce_late(const Readers& readers) {
  std::vector<SlotRef> slots;
  for (Bucket& bucket : buckets_) {
    for (const Slot& planned : bucket.plan().slots) {
      if (!flags().has(planned.tensor, GradFlag::late)) continue;
      slots.push_back(result_.layout->slot(planned.tensor));
      if (channel_.members().rank < settings_.divisor) continue;
      bucket.device().zero(readers(bucket.plan().device), slots.back().address(),
                           planned.count * size_of(bucket.plan().type));
    }
  }
  for (const auto& [tensor, gradient] : std::exchange(late_, {})) {
    const SlotRef slot = result_.layout->slot(tensor);
    Device& device = slot.bucket->device();
    Stream reader = readers(device.id());
    device.record(reader)->block(gradient.stream);
    if (settings_.eps) {
      const Readings readings{device.allocate_statistics(1), *settings_.eps, settings_.eps_factor};
      device.measure(gradient.stream,
                     {{{gradient.data, 0, gradient.count}}, gradient.type, readings});
      result_.statistics.entries[tensor].late.push_back(readings.table);
    }
    add_into(slot, gradient, false);
    device.record(gradient.stream)->block(reader);
  }
  for (const auto& [bucket, slot] : slots) {
    ops_[bucket->id()].reduce_again(slot, settings_, readers(bucket->plan().device));
  }
  for (const auto& [bucket, slot] : slots) ops_[bucket->id()].wait(readers(bucket->plan().device));
}

void Round::collect_statistics() {
  auto& entries = result_.statistics.entries;
  for (const Bucket& bucket : buckets_) {
    const BucketOp& op = ops_[bucket.id()];
    result_.statistics.events.push_back(op.post());
    for (std::size_t slot = 0; slot < bucket.plan().slots.size(); ++slot) {
      const std::size_t tensor = bucket.plan().slots[slot].tensor;
      if (!flags().has(tensor, GradFlag::used) || flags().has(tensor, GradFlag::sparse)) continue;
      RoundStatistics::Entry& entry = entries[tensor];
      entry.local = entries_[tensor].missed ? entry.late.front() : op.local.at(slot);
      if (entries_[tensor].missed) entry.late.erase(entry.late.begin());
      entry.reduced = op.reduced.at(slot);
    }
  }
  for (std::size_t i = 0; i < arrivals_.size(); ++i) entries[arrivals_[i]].arrival = i;
}

}  // namespace brigade
