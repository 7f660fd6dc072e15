// The part of BucketReducer that decides on its plan.
#include <numeric>
#include <utility>

#include "bucket/reducer.h"
#include "bucket/saved_plan.h"

namespace brigade {

void BucketReducer::plan_first() {
  if (options_.plan) return adopt(*options_.plan);
  std::vector<std::size_t> order(tensors_.size());
  std::iota(order.rbegin(), order.rend(), 0);
  plan_for(std::move(order));
}

// Collective. Every rank follows rank 0's order.
void BucketReducer::plan_for(std::vector<std::size_t> order) {
  const Plan plan =
      make_plan(tensors_, index_.adopt_order(*channel_, std::move(order)), options_,
                [&](DeviceId device) { return channel_->transport(device).device().alignment(); });
  if (layout_ && plan == layout_->plan()) return;
  channel_->members().log.debug("the plan has ", plan.size(), " buckets");
  std::vector<std::vector<std::size_t>> contents;
  for (const BucketPlan& bucket : plan) {
    auto& tensors = contents.emplace_back();
    for (const Slot& slot : bucket.slots) tensors.push_back(slot.tensor);
  }
  shown_.plan(std::move(contents));
  previous_ = std::exchange(layout_, std::make_unique<Layout>(*channel_, plan, tensors_.size()));
}

void BucketReducer::adopt(const ReducerPlan& plan) {
  Cuts cuts = unfold_plan(plan, tensors_);
  options_.bucket_splits = std::move(cuts.splits);
  estimate_ = plan.estimate;
  replanned_ = true;
  plan_for(std::move(cuts.order));
}

// Tensors that did not arrive go last, where they hold up nothing.
void BucketReducer::replan() {
  replanned_ = true;
  std::vector<std::size_t> order = arrivals_;
  for (std::size_t tensor = tensors_.size(); tensor-- > 0;) {
    if (progress_[tensor] != Progress::ready) order.push_back(tensor);
  }
  plan_for(std::move(order));
}

// All ranks agree on which rounds are sound, so they take each of these steps together.
void BucketReducer::learn_from_round(bool sound) {
  if (sound && !replanned_) {
    replan();
    if (options_.bucket_auto) tuner_.emplace();
  } else if (sound && tuner_ && tuner_->observe(stopwatch_.seconds())) {
    adopt(tuner_->choose(*channel_, tensors_, layout_->plan(), settings_));
    tuner_.reset();
    channel_->members().log.info("the automatic bucket size gives ", layout_->buckets().size(),
                                 " buckets");
  }
  if (tuner_) stopwatch_.time_next_round();
}

ReducerPlan BucketReducer::plan() const {
  ReducerPlan plan = describe_plan(tensors_, layout_->plan());
  plan.estimate = estimate_;
  return plan;
}

}  // namespace brigade
