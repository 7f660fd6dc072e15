#include "bucket/planner.h"

#include <utility>

#include "bucket/refit.h"
#include "bucket/saved_plan.h"

namespace brigade {

Planner::Planner(Channel& channel, std::span<const TensorEntry> tensors, const TensorIndex& index,
                 trace::RoundView& view, Options options)
    : channel_(channel),
      tensors_(tensors),
      index_(index),
      view_(view),
      options_(std::move(options)) {
  options_.plan ? adopt(*options_.plan) : plan_for({});
  knows_order_ = options_.bucket_splits.has_value();
}

void Planner::learn(std::vector<std::size_t> arrivals, std::span<const double> seconds,
                    const LaunchSettings& settings) {
  if (!std::exchange(knows_order_, true)) {
    plan_for(std::move(arrivals));
    if (options_.bucket_auto) tuner_.emplace();
  } else if (tuner_ && tuner_->observe(seconds)) {
    adopt(tuner_->choose(channel_, tensors_, layout_->plan(), settings));
    tuner_.reset();
    channel_.members().log.info("the automatic bucket size gives ", layout_->buckets().size(),
                                " buckets");
  }
}

// Every rank follows rank 0's order. Tensors that it leaves out go last, where they hold up
// nothing.
void Planner::plan_for(std::vector<std::size_t> order) {
  std::vector<bool> listed(tensors_.size());
  for (const std::size_t tensor : order) listed[tensor] = true;
  for (std::size_t tensor = tensors_.size(); tensor-- > 0;) {
    if (!listed[tensor]) order.push_back(tensor);
  }
  std::size_t bytes = 0;  // no bucket is larger, but for padding
  for (const TensorEntry& tensor : tensors_) bytes += tensor.count * size_of(tensor.type);
  const Plan plan = make_plan(
      tensors_, index_.adopt_order(channel_, std::move(order)), options_,
      [&](DeviceId device) { return channel_.transport(device, bytes).device().alignment(); });
  if (layout_ && plan == layout_->plan()) return;
  channel_.members().log.debug("the plan has ", plan.size(), " buckets");
  layout_ = std::make_shared<Layout>(channel_, plan, tensors_.size());
  view_.plan(layout_->contents());
}

void Planner::adopt(const ReducerPlan& plan) {
  Cuts cuts = unfold_plan(plan, tensors_);
  options_.bucket_splits = std::move(cuts.splits);
  estimate_ = plan.estimate;
  plan_for(std::move(cuts.order));
}

std::string Planner::settled() const {
  return knows_order_ && !tuner_ ? encode_plan(describe()) : "";
}

void Planner::resume(const std::string& settled) {
  if (settled.empty()) return;
  Options saved{.plan = decode_plan(settled, "the earlier plan")};
  refit(saved, tensors_);  // the model may have changed since
  adopt(*saved.plan);
  knows_order_ = true;
}

ReducerPlan Planner::describe() const {
  ReducerPlan plan = describe_plan(tensors_, layout_->plan());
  plan.estimate = estimate_;
  return plan;
}

}  // namespace brigade
