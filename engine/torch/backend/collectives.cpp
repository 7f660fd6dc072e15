#include "torch/backend/collectives.h"

#include <brigade/error.h>
#include <c10/util/hash.h>

#include <algorithm>
#include <numeric>
#include <utility>

namespace brigade::backend {
namespace {

// The tensors are contiguous, and of one size.
bool is_apart(const at::Tensor& tensor, const Tensors& list, int own) {
  const auto start = [](const at::Tensor& one) {
    return reinterpret_cast<std::intptr_t>(one.const_data_ptr());
  };
  for (int rank = 0; rank < std::ssize(list); ++rank) {
    const auto distance = static_cast<std::size_t>(std::abs(start(list[rank]) - start(tensor)));
    if (distance < tensor.nbytes() && (rank != own || distance != 0)) return false;
  }
  return true;
}

std::vector<std::int64_t> sizes_in_bytes(const Shares& shares) {
  std::vector<std::int64_t> sizes;
  for (const auto& [count, type] : shares) {
    sizes.push_back(count * static_cast<std::int64_t>(c10::elementSize(type)));
  }
  return sizes;
}

// A share as one number. The type of an empty one does not matter.
constexpr std::int64_t type_codes = 256;
std::int64_t code_of(const Share& share) {
  return share.count == 0 ? 0 : share.count * type_codes + static_cast<std::int64_t>(share.type);
}

std::string describe_share(std::int64_t code) {
  if (code == 0) return "nothing";
  return cat(code / type_codes, " x ", name_of(static_cast<at::ScalarType>(code % type_codes)));
}

std::int64_t hash_of(int sender, int receiver, const Share& share) {
  const std::uint64_t pair = static_cast<std::uint64_t>(sender) << 32 | receiver;
  return static_cast<std::int64_t>(c10::twang_mix64(c10::twang_mix64(pair) ^ code_of(share)));
}

}  // namespace

at::Tensor as_bytes(const at::Tensor& tensor) {
  return tensor.as_strided({tensor.numel()}, {1}).view(at::kByte);
}

Tensors as_bytes(Tensors tensors) {
  for (auto& tensor : tensors) tensor = as_bytes(tensor);
  return tensors;
}

template <class Options>
Options Collectives::options() const {
  Options result;
  result.timeout = gloo_timeout;
  return result;
}

std::string Collectives::rooted(int root) const {
  return ", root " + std::to_string(members_.global_ranks[root]);
}

void Collectives::finish(c10::intrusive_ptr<c10d::Work> work, const at::Tensor& like,
                         std::string_view note) {
  const std::string detail = like.defined() ? name_of(like.scalar_type()).append(note) : "";
  const auto count = like.defined() ? static_cast<std::uint64_t>(like.numel()) : 0;
  const auto timeout_message = [&](std::span<const int>) {
    return members_.describe_stall(name_, "not every rank did its part");
  };
  op_log_.record({name_, count, detail}, [&] {
    wait_for(*gloo_.follow(std::move(work)), WaitKind::arrival, timeout_message,
             members_.wait_policy.within(timeout_), fault_);
  });
}

void Collectives::run(const Header& header, Arrays arrays, const Tensors& inputs,
                      const Tensors& outputs) {
  arrays.count = inputs[0].nbytes() / arrays.kernel.element_bytes;
  for (const auto& input : inputs) arrays.inputs.push_back(input.const_data_ptr());
  for (const auto& output : outputs) arrays.outputs.push_back(output.data_ptr());
  if (!channel_.is_on_one_host())
    arrays.owner = std::make_shared<std::array<Tensors, 2>>(std::array{inputs, outputs});
  channel_.run(header, std::move(arrays), timeout_);
}

void Collectives::allreduce(const at::Tensor& data, Operator op, std::optional<int> root) {
  std::string detail = name_of(data.scalar_type()) + ", " + name_of(op);
  if (root) detail += cat(", to ", members_.global_ranks[*root]);
  const Tensors row{data};
  run({OpKind::allreduce, static_cast<std::uint64_t>(data.numel()), detail},
      {.kernel = kernel_for(data.scalar_type(), op)}, row, row);
}

void Collectives::reduce_scatter(const Tensors& inputs, const at::Tensor& output, Operator op) {
  const auto result = is_apart(output, inputs, members_.rank) ? output : at::empty_like(output);
  run({OpKind::reduce_scatter, static_cast<std::uint64_t>(output.numel()),
       name_of(output.scalar_type()) + ", " + name_of(op)},
      {.pattern = Pattern::reduce_scatter, .kernel = kernel_for(output.scalar_type(), op)}, inputs,
      {result});
  if (!result.is_same(output)) as_bytes(output).copy_(as_bytes(result));
}

void Collectives::allgather(const at::Tensor& input, const Tensors& outputs) {
  run({OpKind::allgather, input.nbytes(), "bytes of " + name_of(input.scalar_type())},
      {Pattern::all_gather}, {is_apart(input, outputs, members_.rank) ? input : input.clone()},
      outputs);
}

void Collectives::broadcast(const at::Tensor& data, int root) {
  const Tensors row{data};
  run(broadcast_header(members_, data.nbytes(), root, ", " + name_of(data.scalar_type())),
      {.pattern = Pattern::broadcast, .root = root}, row, row);
}

void Collectives::reduce(const at::Tensor& data, Operator op, int root) {
  allreduce(members_.rank == root ? data : data.clone(), op, root);
}

void Collectives::sparse_sum(const at::Tensor& data) {
  announce({OpKind::allreduce, static_cast<std::uint64_t>(data.numel()),
            name_of(data.scalar_type()) + ", sparse"});
  Tensors tensors{data};
  finish(gloo_->allreduce(tensors, options<c10d::AllreduceOptions>()), data, ", sparse");
}

void Collectives::gather(const at::Tensor& input, const Tensors& outputs, int root) {
  announce({OpKind::gather, static_cast<std::uint64_t>(input.numel()),
            name_of(input.scalar_type()) + rooted(root)});
  Tensors inputs{as_bytes(input)};
  std::vector<Tensors> lists(members_.rank == root ? 1 : 0, as_bytes(outputs));
  auto chosen = options<c10d::GatherOptions>();
  chosen.rootRank = root;
  finish(gloo_->gather(lists, inputs, chosen), input, rooted(root));
}

void Collectives::scatter(const Tensors& inputs, const at::Tensor& output, int root) {
  announce({OpKind::scatter, static_cast<std::uint64_t>(output.numel()),
            name_of(output.scalar_type()) + rooted(root)});
  Tensors outputs{as_bytes(output)};
  std::vector<Tensors> lists(members_.rank == root ? 1 : 0, as_bytes(inputs));
  auto chosen = options<c10d::ScatterOptions>();
  chosen.rootRank = root;
  finish(gloo_->scatter(outputs, lists, chosen), output, rooted(root));
}

void Collectives::all_to_all(const at::Tensor& input, const Shares& sent, const at::Tensor& output,
                             const Shares& received) {
  announce({OpKind::all_to_all, 0});
  compare_shares(sent, received);
  auto source = as_bytes(input);
  auto target = as_bytes(output);
  auto source_sizes = sizes_in_bytes(sent);
  auto target_sizes = sizes_in_bytes(received);
  finish(gloo_->alltoall_base(target, source, target_sizes, source_sizes,
                              options<c10d::AllToAllOptions>()),
         input, trace::uneven);
}

std::vector<std::int64_t> Collectives::allgather_numbers(std::vector<std::int64_t> mine) {
  std::vector<std::int64_t> all(mine.size() * members_.size());
  const std::size_t bytes = mine.size() * sizeof mine[0];
  std::ranges::copy(mine, &all[mine.size() * members_.rank]);
  channel_.run({OpKind::allgather, bytes, "bytes of int64"},
               Arrays::all_gather(all.data(), bytes, members_), timeout_);
  return all;
}

// Each share's hash comes once from its sender and once from its receiver, so all of them cancel if
// those agree. The shares themselves travel only to word the error.
void Collectives::compare_shares(const Shares& sent, const Shares& received) {
  const int size = members_.size();
  std::int64_t hashes = 0;
  for (int peer = 0; peer < size; ++peer) {
    hashes ^=
        hash_of(members_.rank, peer, sent[peer]) ^ hash_of(peer, members_.rank, received[peer]);
  }
  const auto all_hashes = allgather_numbers({hashes});
  if (std::reduce(all_hashes.begin(), all_hashes.end(), std::int64_t{0}, std::bit_xor()) == 0)
    return;

  std::vector<std::int64_t> codes;
  for (int peer = 0; peer < size; ++peer) {
    codes.insert(codes.end(), {code_of(sent[peer]), code_of(received[peer])});
  }
  const auto all = allgather_numbers(std::move(codes));
  op_log_.record({name_}, [&] {
    for (std::size_t pair = 0; pair < all.size() / 2; ++pair) {
      const std::size_t sender = pair / size;
      const std::size_t receiver = pair % size;
      const std::int64_t given = all[2 * pair];
      const std::int64_t expected = all[2 * (receiver * size + sender) + 1];
      if (given == expected) continue;
      throw MismatchError(cat("in ", name_, " of group \"", members_.name, "\", ",
                              members_.describe(static_cast<int>(sender)), " sends ",
                              describe_share(given), " to ",
                              members_.describe(static_cast<int>(receiver)), ", which expects ",
                              describe_share(expected),
                              ". Each output must have the size and type of what is sent to it."));
    }
  });
}

}  // namespace brigade::backend
