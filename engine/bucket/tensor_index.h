// Matches the ranks' tensors by name.
#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "bucket/tensor.h"
#include "transport/channel.h"

namespace brigade {

// Facts by name, such as {"fc.weight", "fp32, shape [3, 4]"}.
using Facts = std::map<std::string, std::string>;

constexpr const char* same_model = "Give every rank the same model and options.";

// Collective. Unless all ranks hold the same facts, every rank throws the same MismatchError, which
// names the first that differs and the rank, and ends with the `advice`.
void verify_facts(Channel& channel, const Facts& facts, const char* advice = same_model);
// Its two halves. How this rank's `facts` first differ from those of `source`, or nothing.
std::string difference(const Membership& members, int source, const Facts& first,
                       const Facts& facts);
// Collective. Some rank has a difference, and every rank throws the lowest one's.
[[noreturn]] void throw_first_difference(Channel& channel, const std::string& mine,
                                         const char* advice = same_model);

// Ranks may list their tensors in any order, so between ranks a tensor is known by its place among
// the sorted names. It never changes, so any thread may read it.
class TensorIndex {
 public:
  // Collective: verifies that the ranks have the same tensors and options.
  TensorIndex(Channel& channel, std::span<const TensorEntry> tensors, const Options& options);

  std::size_t sorted_place(std::size_t tensor) const { return sorted_place_[tensor]; }
  // Rank 0's order, in this rank's indices. Collective.
  std::vector<std::size_t> adopt_order(Channel& channel, std::vector<std::size_t> order) const;

  std::vector<std::string> names;  // in this rank's order

 private:
  std::vector<std::size_t> sorted_;
  std::vector<std::size_t> sorted_place_;
};

}  // namespace brigade
