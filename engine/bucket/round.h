// One averaging of a reducer's tensors, from the first gradient to the results:
//
//   Round round(reducer);
//   round.ready(tensor, gradient);               // in any order; buckets leave in the plan's
//   RoundResult result = round.finish(readers);  // waits for the buckets and the peers' flags
//
// The round's progress is in this object, and ends with it. Only the trace keeps a copy, for the
// watchdog. A reducer has one round at a time, which is for one thread at a time.
//
// A bad argument is a UsageError, and the round goes on. Any other failure leaves this rank out of
// step with its peers for good: the channel is aborted, the gradients are released, and every later
// call throws the same error. The same happens if a round is destroyed before its finish().
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "bucket/flags.h"
#include "bucket/reducer.h"
#include "bucket/statistics.h"
#include "bucket/stopwatch.h"
#include "trace/range.h"

namespace brigade {

// What may differ from round to round. All ranks give the same `divisor`, `eps`, `follow_up` and
// `extra_flag_bytes`.
struct RoundConfig {
  // In place of what the reducer's options say.
  std::optional<int> divisor{};
  std::optional<double> eps{};
  const float* eps_factor = nullptr;            // see Readings
  std::function<EventPtr(Reduction)> reduce{};  // in place of the transport
  std::function<bool()> hold_gpu_buckets{};  // asked as each is due, until flush(): see overlap.h
  bool timed = false;                        // fills RoundResult::seconds
  // It reduces what the round before had no slots for, so its order is not one to plan by.
  bool follow_up = false;
  std::optional<std::int64_t> step{};  // its number in the trace; by default, the next
  std::size_t extra_flag_bytes = 0;    // see Flags::extra()
  trace::Profiler profiler = nullptr;
};

struct RoundResult {
  // Where the results are: a tensor's is in its slot, if its flag says `used`. The reducer may have
  // a new plan by now, and the old one's memory lasts while this does.
  std::shared_ptr<Layout> layout;
  Flags flags;                    // the OR of all ranks'
  int divisor = 1;                // of the sums
  RoundStatistics statistics{};   // it has no entries without an `eps`
  std::vector<double> seconds{};  // when each gradient arrived, if the round was timed
};

// The stream that will read the results on each device.
using Readers = std::function<Stream(DeviceId)>;

class Round {
 public:
  explicit Round(BucketReducer& reducer, RoundConfig config = {});
  Round(const Round&) = delete;
  Round& operator=(const Round&) = delete;
  ~Round();

  // ready() gives a tensor's gradient, and accumulate() a part of it: see <brigade/reducer.h>. Only
  // wait() waits for a peer. It throws if the tensor's bucket has not been launched.
  void accumulate(std::size_t tensor, Gradient gradient);
  void ready(std::size_t tensor, Gradient gradient);
  void* wait(std::size_t tensor, const Readers& readers);

  // For a ready tensor that was given as a copy of its slot: unless its bucket has left, the slot
  // is reduced in place after all.
  void reduce_in_place(std::size_t tensor);

  // Launches the remaining buckets now, with zeros for what is missing. A gradient that becomes
  // ready afterwards is reduced at the close, as a late part is. See overlap.h.
  void launch_early();

  bool has_launched_all() const { return ops_.size() == buckets_.size(); }
  // For the caller's own flags. flush() adds what this rank has given, and sends them all.
  Flags& flags() { return result_.flags; }

  // The close has two halves, so that a caller with several reducers can start them all before it
  // waits for any. This one launches the remaining buckets, with zeros for what is missing, and
  // sends the flags. A rank that has failed passes `abandon`, and the peers find it in their flags.
  void flush(bool abandon = false);
  // Once all are launched: makes each GPU's reader wait for this round's buckets, so that work
  // queued there later, such as another group's collective, cannot run beside them. The host does
  // not wait.
  void fence(const Readers& readers);
  // The second half, which does the first if need be. It is the last call.
  RoundResult finish(const Readers& readers);

 private:
  enum class State : std::uint8_t { open, flushed, abandoned, over };
  // What this rank has given for one tensor.
  struct Entry {
    enum class Status : std::uint8_t { absent, accumulating, ready } status = Status::absent;
    Gradient gradient{};  // what its bucket will read: the caller's memory, or the sum in the slot
    bool missed = false;  // its bucket had left when it became ready
  };

  void add_to_sum(std::size_t tensor, SlotRef slot, const Gradient& gradient);
  void advance();
  void launch(Bucket& bucket);
  void release(const Bucket& bucket);
  void write_flags();
  void wait_for_peers(const Readers& readers);
  void wait_for_flags();
  void reduce_late(const Readers& readers);
  void collect_statistics();
  template <class Step>
  void guarded(const Step& step);
  void abort_channel(const std::exception_ptr& error);

  BucketReducer& reducer_;
  Channel& channel_;
  const LaunchSettings settings_;
  const std::function<bool()> hold_gpu_buckets_;
  const trace::Profiler profiler_;
  RoundResult result_;
  const std::span<Bucket> buckets_;
  State state_ = State::open;

  std::vector<Entry> entries_;
  std::vector<std::size_t> arrivals_;                   // the tensors that are ready, in order
  std::vector<std::pair<std::size_t, Gradient>> late_;  // parts that came after that
  std::optional<Stopwatch> stopwatch_;

  std::vector<BucketOp> ops_;  // of the buckets that have been launched
  std::size_t released_ = 0;   // how many of those have handed their gradients back
  std::size_t filled_ = 0;     // how many slots at the start of the next bucket are ready
  EventPtr flags_exchanged_;
};

}  // namespace brigade
