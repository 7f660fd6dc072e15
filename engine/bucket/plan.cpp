#include "bucket/plan.h"

#include <brigade/error.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <tuple>

#include "core/text.h"

namespace brigade {
namespace {

constexpr std::int64_t default_bucket_bytes = 25 << 20;

// A bucket being filled.
struct Draft {
  BucketPlan plan;
  std::size_t bytes = 0;
  std::size_t last = 0;  // the position in the order at which it fills
};

// Whether the tensor at `position` may not join this bucket.
bool cut_before(const Draft& draft, const TensorEntry& tensor, std::size_t position,
                std::size_t tensors, const Options& options) {
  if (const auto& splits = options.bucket_splits) {
    const auto part = [&](std::size_t at) {
      const auto index = static_cast<std::int64_t>(tensors - 1 - at);
      return std::lower_bound(splits->begin(), splits->end(), index);
    };
    return part(position) != part(draft.last);
  }
  if (options.bucket_tensors) return std::ssize(draft.plan.slots) >= *options.bucket_tensors;
  return draft.bytes + tensor.count * size_of(tensor.type) >
         static_cast<std::size_t>(options.bucket_bytes.value_or(default_bucket_bytes));
}

}  // namespace

void check_cuts(const Options& options, std::size_t tensors) {
  std::vector<std::string> given;
  if (options.bucket_bytes) given.emplace_back("a bucket size");
  if (options.bucket_tensors) given.emplace_back("bucket_tensors");
  if (options.bucket_splits) given.emplace_back("bucket_splits");
  if (options.bucket_auto) given.emplace_back("bucket_auto");
  if (options.plan) given.emplace_back("a plan");
  if (given.size() > 1) {
    throw UsageError(cat("buckets are cut in one way, but both ", given[0], " and ", given[1],
                         " were given. Keep one."));
  }
  if (options.bucket_bytes && *options.bucket_bytes <= 0) {
    throw UsageError(
        cat("the bucket size must be positive, but it is ", *options.bucket_bytes, " bytes."));
  }
  if (options.bucket_tensors && *options.bucket_tensors <= 0) {
    throw UsageError(
        cat("bucket_tensors must be positive, but it is ", *options.bucket_tensors, "."));
  }
  std::int64_t previous = -1;
  for (const std::int64_t split : options.bucket_splits.value_or(std::vector<std::int64_t>{})) {
    if (split < 0 || split >= static_cast<std::int64_t>(tensors)) {
      throw UsageError(cat("bucket_splits holds ", split, ", but the ", tensors,
                           " tensors have the indices 0 to ", tensors - 1, "."));
    }
    if (split <= previous) {
      throw UsageError(cat("bucket_splits must increase, but ", split, " follows ", previous, "."));
    }
    previous = split;
  }
}

Plan make_plan(std::span<const TensorEntry> tensors, std::span<const std::size_t> order,
               const Options& options, const std::function<std::size_t(DeviceId)>& alignment) {
  std::vector<Draft> drafts;
  std::map<std::tuple<DeviceId, DType, const Codec*>, std::size_t> open;
  for (std::size_t position = 0; position < order.size(); ++position) {
    const TensorEntry& tensor = tensors[order[position]];
    if (!tensor.planned) continue;
    const auto [entry, first] = open.try_emplace({tensor.device, tensor.type, tensor.codec});
    if (first || cut_before(drafts[entry->second], tensor, position, order.size(), options)) {
      entry->second = drafts.size();
      drafts.push_back({{tensor.device, tensor.type, tensor.codec}});
    }

    Draft& draft = drafts[entry->second];
    // A slot starts a block of its codec. If it travels as numbers, it is aligned in their type
    // too.
    const DType wire = tensor.codec->number_type().value_or(tensor.type);
    const std::size_t unit =
        std::lcm(alignment(tensor.device) / std::min(size_of(tensor.type), size_of(wire)),
                 tensor.codec->block_values());
    draft.plan.slots.push_back({order[position], draft.plan.count, tensor.count});
    draft.plan.count += (tensor.count + unit - 1) / unit * unit;
    draft.bytes += tensor.count * size_of(tensor.type);
    draft.last = position;
  }

  std::sort(drafts.begin(), drafts.end(),
            [](const Draft& a, const Draft& b) { return a.last < b.last; });
  Plan plan;
  for (Draft& draft : drafts) plan.push_back(std::move(draft.plan));
  return plan;
}

}  // namespace brigade
