#include "torch/backend/collectives.h"

#include <brigade/error.h>
#include <c10/util/hash.h>

#include <algorithm>
#include <numeric>
#include <utility>

#include "transport/shm/collectives.h"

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

void Collectives::finish(c10::intrusive_ptr<c10d::Work> work, const at::Tensor& model,
                         std::string_view note) {
  const std::string detail = model.defined() ? name_of(model.scalar_type()).append(note) : "";
  const auto count = model.defined() ? static_cast<std::uint64_t>(model.numel()) : 0;
  const auto timeout_message = [&](std::span<const int>) {
    return members_.describe_stall(name_, "not every rank did its part");
  };
  op_log_.record({name_, count, detail}, [&] {
    wait_for(*gloo_.follow(std::move(work)), WaitKind::arrival, timeout_message,
             members_.wait_policy.within(timeout_), fault_);
  });
}

std::string Collectives::detail_of(const ReduceKernel& kernel, std::optional<int> root) const {
  return root ? cat(kernel.name(), ", to ", members_.global_ranks[*root]) : kernel.name();
}

void Collectives::reduce_scatter(const Tensors& inputs, const at::Tensor& output,
                                 const ReduceKernel& kernel) {
  if (is_apart(output, inputs, members_.rank)) return reduce_scatter_apart(inputs, output, kernel);
  const auto result = at::empty_like(output);
  reduce_scatter_apart(inputs, result, kernel);
  as_bytes(output).copy_(as_bytes(result));
}

void Collectives::allgather(const at::Tensor& input, const Tensors& outputs) {
  allgather_apart(is_apart(input, outputs, members_.rank) ? input : input.clone(), outputs);
}

void Collectives::reduce(const at::Tensor& data, const ReduceKernel& kernel, int root) {
  allreduce(members_.rank == root ? data : data.clone(), kernel, root);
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
  // The tensors own their memory, which a network that fails may go on writing to.
  const auto input = at::empty({std::ssize(mine)}, at::dtype(at::kLong));
  const auto output = at::empty({std::ssize(all)}, at::dtype(at::kLong));
  std::ranges::copy(mine, input.mutable_data_ptr<std::int64_t>());
  allgather_apart(input, output.split(std::ssize(mine)));
  std::copy_n(output.const_data_ptr<std::int64_t>(), all.size(), all.begin());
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

void ShmCollectives::run(const std::shared_ptr<shm::Task>& task) {
  pipeline_.submit(task, shm::Driver::caller);
  const WaitPolicy& usual = pipeline_.members().wait_policy;
  timeout_ == usual.timeout.now() ? task->synchronize() : task->synchronize(usual.within(timeout_));
}

void ShmCollectives::announce(const Header& header) { run(shm::barrier(header)); }

void ShmCollectives::allreduce(const at::Tensor& data, const ReduceKernel& kernel,
                               std::optional<int> root) {
  const std::string name = detail_of(kernel, root);
  run(shm::allreduce(pipeline_, data.data_ptr(), data.numel(), {name, data.itemsize(), kernel}));
}

void ShmCollectives::reduce_scatter_apart(const Tensors& inputs, const at::Tensor& output,
                                          const ReduceKernel& kernel) {
  std::vector<const void*> addresses(inputs.size());
  for (std::size_t i = 0; i < inputs.size(); ++i) addresses[i] = inputs[i].const_data_ptr();
  run(shm::reduce_scatter(pipeline_, std::move(addresses), output.data_ptr(), output.numel(),
                          {kernel.name(), output.itemsize(), kernel}));
}

void ShmCollectives::allgather_apart(const at::Tensor& input, const Tensors& outputs) {
  std::vector<void*> addresses(outputs.size());
  for (std::size_t i = 0; i < outputs.size(); ++i) addresses[i] = outputs[i].data_ptr();
  run(shm::allgather(pipeline_, input.const_data_ptr(), std::move(addresses), input.nbytes(),
                     name_of(input.scalar_type())));
}

void ShmCollectives::broadcast(const at::Tensor& data, int root) {
  run(shm::broadcast(pipeline_, data.data_ptr(), data.nbytes(), root, name_of(data.scalar_type())));
}

}  // namespace brigade::backend
