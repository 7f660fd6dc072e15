#include "bucket/refit.h"

#include <algorithm>
#include <map>

#include "bucket/precision.h"

namespace brigade {
namespace {

void refit(ReducerPlan& plan, std::span<const TensorEntry> tensors) {
  std::map<std::string, std::size_t> unplaced;
  for (const TensorEntry& tensor : tensors) unplaced.emplace(tensor.name, tensor.count);
  const auto keep_present = [&](std::vector<ReducerPlan::Tensor>& listed) {
    std::vector<ReducerPlan::Tensor> present;
    for (const auto& tensor : listed) {
      if (auto found = unplaced.extract(tensor.name))
        present.push_back({tensor.name, found.mapped()});
    }
    listed = std::move(present);
  };
  std::ranges::for_each(plan.buckets, keep_present);
  keep_present(plan.others);
  for (const auto& [name, count] : unplaced) plan.others.push_back({name, count});
}

}  // namespace

void refit(Options& options, std::span<const TensorEntry> tensors) {
  if (options.plan) refit(*options.plan, tensors);
  if (options.bucket_splits) {
    std::erase_if(*options.bucket_splits, [&](auto split) { return split >= std::ssize(tensors); });
  }
  const auto unused = [&](const std::string& pattern) { return !matches_any(pattern, tensors); };
  std::erase_if(options.wire_deny, unused);
  if (!options.wire_allow) return;
  std::erase_if(*options.wire_allow, unused);
  if (!options.wire_allow->empty()) return;
  options.wire_allow.reset();
  options.wire_dtype.reset();
}

}  // namespace brigade
