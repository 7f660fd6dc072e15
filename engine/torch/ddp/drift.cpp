#include "torch/ddp/drift.h"

#include <ATen/ops/empty.h>
#include <brigade/error.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <map>

namespace brigade::ddp {
namespace {

// Each step can be undone, so a change within any one word always changes the sum.
std::uint64_t checksum_of(const at::Tensor& parameter) {
  const at::Tensor dense = parameter.detach().to_dense();
  const at::Tensor values =
      is_flat(dense) ? dense.cpu() : at::empty(dense.sizes(), dense.scalar_type()).copy_(dense);
  const auto* bytes = static_cast<const std::byte*>(values.const_data_ptr());
  const auto mix = [](std::uint64_t sum, std::uint64_t word) {
    return std::rotl((sum ^ word) * 0x9e3779b97f4a7c15, 29);
  };
  using Words = std::array<std::uint64_t, 4>;  // four chains, which the processor runs side by side
  Words sums{};
  const auto add = [&](std::size_t offset, std::size_t size) {
    Words words{};
    std::memcpy(words.data(), bytes + offset, size);
    for (std::size_t i = 0; i < sums.size(); ++i) sums[i] = mix(sums[i], words[i]);
  };
  const std::size_t size = values.nbytes();
  std::size_t done = 0;
  for (; done + sizeof(Words) <= size; done += sizeof(Words)) add(done, sizeof(Words));
  if (done < size) add(done, size - done);
  std::uint64_t total = size;
  for (const std::uint64_t sum : sums) total = mix(total, sum);
  return total;
}

// The largest party is taken to be right, and among equals the one with the lowest rank.
std::string describe_odd_ranks(Channel& channel, std::uint64_t mine) {
  const Membership& members = channel.members();
  const auto all = channel.all_gather(cat(mine));
  std::map<std::string, int> votes;
  for (const auto& sum : all) ++votes[sum];
  const auto usual = *std::ranges::max_element(all, {}, [&](auto sum) { return votes[sum]; });
  std::vector<int> odd;
  std::vector<int> others;
  for (int rank = 0; rank < members.size(); ++rank) {
    (all[rank] == usual ? others : odd).push_back(rank);
  }
  return cat("on ", members.describe(odd), " differs from that on ", members.describe(others));
}

}  // namespace

void check_replicas(Channel& channel, std::vector<NamedTensor> parameters, std::uint64_t step) {
  std::ranges::sort(parameters, {}, &NamedTensor::name);
  parameters = unwrapped(std::move(parameters));
  std::vector<std::uint64_t> words;  // a bit that differs between ranks ends up set in both
  for (const NamedTensor& parameter : parameters) {
    const std::uint64_t sum = checksum_of(parameter.tensor);
    words.insert(words.end(), {sum, ~sum});
  }
  channel.allreduce_or<std::uint64_t>(words);

  std::vector<const NamedTensor*> drifted;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    if ((words[2 * i] & words[2 * i + 1]) != 0) drifted.push_back(&parameters[i]);
  }
  if (drifted.empty()) return;
  throw MismatchError(
      cat("the replicas have drifted apart by step ", step, ": ", drifted.front()->name, " ",
          describe_odd_ranks(channel, checksum_of(drifted.front()->tensor)), " (", drifted.size(),
          " of ", parameters.size(), " parameters differ). Look for what some ranks do alone: a ",
          "skipped optimizer step, another learning rate, or an edit to weights or gradients."));
}

}  // namespace brigade::ddp
