// Decides which tensors share a bucket, and holds the memory for that plan.
//
// The first plan expects the gradients in the reverse order of the tensors. The second, made as the
// first round ends, follows the order in which rank 0 got them. With Options::bucket_auto a third
// follows, once the tuner has timed a few rounds. Bucket boundaries (cuts) that the user gave are
// never changed.
//
// It is for its reducer's thread. A new plan is collective, and a failure there breaks the channel.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "bucket/layout.h"
#include "bucket/tensor_index.h"
#include "bucket/tuner.h"

namespace brigade {

class Planner {
 public:
  // Collective. All but the options must outlive it.
  Planner(Channel& channel, std::span<const TensorEntry> tensors, const TensorIndex& index,
          trace::RoundView& view, Options options);

  const Options& options() const { return options_; }
  // For the open round, or the next. An earlier one lives for as long as a RoundResult holds it.
  const std::shared_ptr<Layout>& layout() const { return layout_; }
  ReducerPlan describe() const;

  // The plan as text, once no round will change it, and until then nothing.
  std::string settled() const;
  // Collective. Goes on with what settled() gave on another channel, if that was anything.
  void resume(const std::string& settled);

  // Whether the next round should be timed.
  bool wants_times() const { return tuner_.has_value(); }
  // Collective, after a round that went well on every rank. `arrivals` lists the tensors that were
  // ready, in order, and `seconds` has each tensor's time if the round was timed.
  void learn(std::vector<std::size_t> arrivals, std::span<const double> seconds,
             const LaunchSettings& settings);

 private:
  void plan_for(std::vector<std::size_t> order);
  void adopt(const ReducerPlan& plan);

  Channel& channel_;
  const std::span<const TensorEntry> tensors_;
  const TensorIndex& index_;
  trace::RoundView& view_;
  Options options_;

  std::shared_ptr<Layout> layout_;
  bool knows_order_ = false;
  std::optional<Tuner> tuner_;  // while the automatic cuts are yet to be chosen
  std::optional<ReducerPlan::Estimate> estimate_;
};

}  // namespace brigade
