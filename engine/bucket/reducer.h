// The reducer behind both the public C++ class and the PyTorch wrapper. It runs rounds: it takes
// gradients in any order, launches buckets in plan order, and deals with those that are absent or
// late. It is for one thread at a time.
#pragma once

#include <brigade/error.h>

#include <exception>
#include <functional>
#include <memory>
#include <vector>

#include "bucket/layout.h"
#include "bucket/statistics.h"
#include "bucket/stopwatch.h"
#include "bucket/tensor_index.h"
#include "bucket/tuner.h"

namespace brigade {

// What the ranks tell each other about a tensor as a round closes. Each learns the OR of all.
enum Note : std::uint8_t {
  used = 1,       // it has a gradient
  late = 2,       // part of that came after the tensor was ready
  sparse = 4,     // it has a sparse gradient, which the caller must reduce
  unplanned = 8,  // it needs a slot that the plan does not give it
};

// The same, about the round as a whole.
enum class RoundFlag : std::uint8_t {
  model_changed = 1,        // the plan no longer fits the parameters
  new_parameters = 2,       // some have yet to take rank 0's values
  buffers = 4,              // the script has buffers synchronised
  buffers_changed = 8,      // the source's have other names, types or shapes than before
  buffers_differ = 16,      // a forward could not take the source's
  in_forward = 32,          // the round is there only to adopt a changed model
  in_backward = 64,         // it is not
  other_collectives = 128,  // backward communicates by other means too
};

struct RoundFlags {
  bool has(RoundFlag flag) const { return (bits & static_cast<std::uint8_t>(flag)) != 0; }
  std::uint8_t bits = 0;
};

// The stream that will read the results on each device.
using Consumers = std::function<Stream(DeviceId)>;

class BucketReducer {
 public:
  // Collective.
  BucketReducer(std::shared_ptr<Channel> channel, std::vector<TensorEntry> tensors,
                Options options);
  BucketReducer(const BucketReducer&) = delete;
  BucketReducer& operator=(const BucketReducer&) = delete;
  ~BucketReducer();

  // Throws the UsageError that the constructor would, without communicating.
  static void check(std::span<const TensorEntry> tensors, const Options& options);

  std::span<const TensorEntry> tensors() const { return tensors_; }
  // The next round's.
  Layout& layout() { return *layout_; }
  ReducerPlan plan() const;
  Stopwatch& stopwatch() { return stopwatch_; }
  // They may change between rounds, on all ranks alike.
  LaunchSettings& settings() { return settings_; }
  // While launches are held, a GPU's buckets, and those after them, wait for flush(): see Overlap.
  void hold_launches(bool hold) { hold_ = hold; }

  // These mean what brigade::Reducer's do.
  void* slot(std::size_t tensor);
  void accumulate(std::size_t tensor, Gradient gradient);
  void ready(std::size_t tensor, Gradient gradient);
  void* wait(std::size_t tensor, const Consumers& consumers);

  // Opens a round, which its first gradient would do anyway.
  void open();
  // For a reducer that takes over from another, so that the trace goes on counting.
  void count_steps_after(std::uint64_t step) { shown_.resume(static_cast<std::int64_t>(step)); }

  void note(std::size_t tensor, Note note);
  void note(RoundFlag flag);
  // Says that this round's order of arrival is not one to plan by.
  void postpone_replan();
  // The first half of the close, which waits for nothing: launches the remaining buckets and the
  // agreement. A caller with several reducers flushes them all before it finishes any.
  void flush(bool abandon = false);
  // Between the halves: makes what the GPUs' consumers are given next follow this round's buckets.
  void fence(const Consumers& consumers);
  // The second half. It returns the ranks that abandoned the round; their gradients so far count.
  std::vector<int> finish(const Consumers& consumers);
  // The error for a rank that learns of those.
  RoundAborted aborted_by(std::span<const int> ranks) const;

  bool idle() const { return phase_ == Phase::idle; }
  // About the round that has just finished, until the next one opens.
  bool agreed(std::size_t tensor, Note note) const;
  RoundFlags agreed_flags() const { return {flags_[round_flags_at()]}; }
  bool agreed_of_any(Note note) const;
  Layout& results() const { return previous_ ? *previous_ : *layout_; }
  // It has no figures unless the settings had an `eps`.
  RoundStatistics statistics();
  // Says that only leases are needed from now on, which lets a replaced plan's memory go.
  void drop_results() { previous_.reset(); }

 private:
  enum class Phase : std::uint8_t { idle, open, flushed, broken };
  enum class Progress : std::uint8_t { none, accumulating, ready };

  SlotRef checked_place(std::size_t tensor) const;
  SlotRef checked_place(std::size_t tensor, const Gradient& gradient) const;
  void follow_last_use(std::size_t tensor, Stream stream);
  void add_into_slot(SlotRef place, Gradient gradient, bool first);
  void advance(bool closing = false);
  std::span<std::uint8_t, Channel::stamp_bytes> stamp();
  std::size_t round_flags_at() const { return flags_.size() - Channel::stamp_bytes - 1; }
  void reduce_late(const Consumers& consumers);
  void await_agreement();
  void plan_first();
  void plan_for(std::vector<std::size_t> order);
  void adopt(const ReducerPlan& plan);
  void replan();
  void learn_from_round(bool sound);
  template <class Step>
  auto guarded(const Step& step);
  void break_down(const std::exception_ptr& error);

  std::shared_ptr<Channel> channel_;
  std::vector<TensorEntry> tensors_;
  Options options_;
  trace::RoundView shown_;
  TensorIndex index_;
  LaunchSettings settings_;
  std::unique_ptr<Layout> layout_;
  std::unique_ptr<Layout> previous_;  // holds the last results, just after a re-plan
  bool replanned_;
  Stopwatch stopwatch_;
  std::optional<Tuner> tuner_;  // while the automatic cuts are yet to be chosen
  std::optional<ReducerPlan::Estimate> estimate_;
  bool hold_ = false;

  Phase phase_ = Phase::idle;
  std::exception_ptr error_;  // why it is broken
  std::vector<Progress> progress_;
  std::vector<Stream> streams_;  // that last added into each slot
  std::vector<std::size_t> arrivals_;
  std::size_t launched_ = 0;  // counts of buckets
  std::size_t released_ = 0;
  std::vector<std::pair<std::size_t, Gradient>> late_;
  std::vector<std::pair<std::size_t, std::shared_ptr<Statistics>>> late_statistics_;
  std::shared_ptr<const std::vector<std::string>> names_;  // for RoundStatistics
  // A byte of notes for each tensor, by shared index; then a bit for each rank that abandons; then
  // a byte of round flags; then the channel's stamp.
  std::vector<std::uint8_t> flags_;
  EventPtr agreement_;
  bool abandoning_ = false;
  bool typical_ = true;  // whether its order of arrival is one to plan by
};

}  // namespace brigade
