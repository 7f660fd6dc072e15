#include "bucket/reducer.h"

#include <unordered_set>
#include <utility>

#include "bucket/saved_plan.h"

namespace brigade {
namespace {

// Sizes in bytes, padding included, then stay far from overflow.
constexpr std::size_t most_elements = std::size_t{1} << 44;

std::vector<TensorEntry> checked(std::vector<TensorEntry> tensors, const Options& options) {
  BucketReducer::check(tensors, options);
  return tensors;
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
                             const Options& options)
    : channel_(std::move(channel)),
      tensors_(checked(std::move(tensors), options)),
      index_(std::make_shared<TensorIndex>(*channel_, tensors_, options)),
      view_(channel_->members(), index_->names),
      planner_(*channel_, tensors_, *index_, view_, options) {}

void BucketReducer::reserve() {
  channel_->guarded([&] { planner_.layout()->reserve(); });
}

SlotRef BucketReducer::slot(std::size_t tensor) const {
  channel_->check();
  if (tensor >= tensors_.size()) {
    throw UsageError(cat("tensor ", tensor, " is not in the plan, which has the tensors 0 to ",
                         tensors_.size() - 1, "."));
  }
  const SlotRef place = planner_.layout()->slot(tensor);
  if (place.bucket == nullptr) {
    throw UsageError(cat("tensor ", tensors_[tensor].name, " is not in the plan."));
  }
  return place;
}

SlotRef BucketReducer::slot(std::size_t tensor, const Gradient& gradient) const {
  const SlotRef place = slot(tensor);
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
  DeviceId found = spec.device;
  // An error here is of the GPU, and not of the argument.
  if (spec.count > 0)
    channel_->guarded([&] { found = place.bucket->device().locate(gradient.data); });
  if (found != spec.device) {
    throw UsageError(cat("the gradient of ", spec.name, " is on ", name_of(found),
                         ", but the plan has that tensor on ", name_of(spec.device),
                         ". Make it there, or describe the tensor as it is."));
  }
  return place;
}

RoundAborted BucketReducer::aborted_by(std::span<const int> ranks) const {
  return RoundAborted(cat("backward failed on ", channel_->members().describe(ranks),
                          ", so this step's gradients are incomplete. See the error there; to go ",
                          "on, clear the gradients."));
}

}  // namespace brigade
