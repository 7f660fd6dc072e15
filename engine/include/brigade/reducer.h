// Averages a model's gradients over the ranks of a communicator.
//
//   brigade::Reducer reducer(communicator, tensors);
//   for (each step) {
//     for (each gradient, as backward makes it) reducer.ready(index, {data, count, type});
//     reducer.finish();
//     for (each tensor) update(weights[index], reducer.result(index));
//   }
//
// The calls from one finish() to the next are a round. A reducer is for one thread at a time.
#pragma once

#include <brigade/communicator.h>
#include <brigade/plan.h>
#include <brigade/types.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace brigade {

class BucketReducer;

struct TensorSpec {
  std::string name;  // ranks match their tensors by it
  std::size_t count = 0;
  DType type = DType::fp32;
  DeviceId device{};
  bool normalization = false;  // part of a normalisation layer: see Options::wire_dtype
};

struct Options {
  // How to cut buckets. Give one of the five at most; the default is 25 MiB.
  std::optional<std::int64_t> bucket_bytes{};
  std::optional<std::int64_t> bucket_tensors{};
  // The last index of each bucket but the final one: {20, 35} cuts 50 tensors into 21, 15 and 14.
  std::optional<std::vector<std::int64_t>> bucket_splits{};
  // Times the second to the fourth round and the transport, and picks the cuts as the fourth ends.
  bool bucket_auto = false;
  std::optional<ReducerPlan> plan{};  // what Reducer::plan() gave in an earlier run

  bool average = true;  // false gives the sum
  Accumulate accumulate = Accumulate::automatic;

  // fp16 or bf16. Allowed tensors travel in it, denied ones in fp32 and the rest in their own type.
  // By default normalisation layers are denied and all others allowed. The lists hold globs on
  // names: `wire_allow` narrows the default to what it names, and `wire_deny` adds to it.
  std::optional<DType> wire_dtype{};
  std::optional<std::vector<std::string>> wire_allow{};
  std::vector<std::string> wire_deny{};

  // With a value, such as 1e-8, each reduction takes statistics on its way: see
  // Reducer::statistics. Values smaller than this in size count as zeros.
  std::optional<double> statistics_eps{};
};

struct GradientStatistics {
  Statistics reduced;  // of the result; the same on every rank
  // Of this rank's own gradient. Parts that were accumulated after ready() count as further values.
  Statistics local;
};

// A gradient, or a part of one. Leave its memory alone until `release` is called, or the round
// ends.
struct Gradient {
  void* data = nullptr;
  std::size_t count = 0;
  DType type = DType::fp32;
  Stream stream = nullptr;  // the work that is queued here so far produces the gradient
  // Frees the gradient. Called once, when work on `stream` may reuse the memory. It runs inside a
  // call to the reducer, and must neither throw nor call the reducer.
  std::function<void()> release{};
  // Also copy the result into `data`, in wait() or finish(). It cannot go with `release`.
  bool copy_back = false;
};

class BRIGADE_API Reducer {
 public:
  // Collective. List the tensors in the order of the forward pass: the first round expects their
  // gradients in reverse, and later ones in the order that rank 0 saw.
  Reducer(const Communicator& communicator, std::vector<TensorSpec> tensors, Options options = {});
  Reducer(Reducer&& other) noexcept;
  Reducer& operator=(Reducer&& other) noexcept;
  ~Reducer();

  // Where this round's gradient may be written directly, to be passed to ready() without a copy.
  // The slot holds nothing of use at first, and its address can change between rounds.
  void* slot(std::size_t index);
  // Adds to a tensor's gradient without communicating, as for all micro-batches but the last. A
  // part that comes after ready() still counts, at the cost of a second reduction in finish().
  void accumulate(std::size_t index, Gradient gradient);
  // Adds the last part of a tensor's gradient, and launches the buckets that are due. It does not
  // wait for peers.
  void ready(std::size_t index, Gradient gradient);

  // Waits for one tensor and returns its result. Its bucket and all earlier buckets must be full.
  // Only finish() can tell that no rank has added to the tensor late, or abandoned the round.
  void* wait(std::size_t index, Stream consumer = nullptr);
  // Collective. Ends the round, counting missing gradients as zero. On a GPU it is `consumer` that
  // waits for the results. Throws RoundAborted if a peer abandoned the round.
  void finish(Stream consumer = nullptr);
  // Takes the place of finish() after a failure, so that the peers throw rather than wait. If
  // finish() has thrown, the round is over, and abandon() in the error's handler does nothing.
  void abandon();

  // The result of the round that has just finished, or null if no rank had a gradient. It is valid
  // until the next round writes to a slot or passes a gradient.
  void* result(std::size_t index) const;
  // The statistics of that result, with a count of 0 if it is null. It needs
  // Options::statistics_eps. On a GPU it makes the calling thread wait for the round.
  GradientStatistics statistics(std::size_t index) const;
  // The indices of each bucket's tensors, in the order of launch.
  std::vector<std::vector<std::size_t>> buckets() const;
  // The buckets by their tensors' names, and what Options::bucket_auto has measured.
  ReducerPlan plan() const;
  // Times the next round on this rank, and has its finish() write a file for brigade-bench --model.
  void record_profile(std::string path);

 private:
  friend class Monitor;
  friend class Optimizer;
  const BucketReducer& engine() const;

  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace brigade
