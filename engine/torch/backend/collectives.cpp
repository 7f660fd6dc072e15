#include "torch/backend/collectives.h"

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

void Collectives::all_to_all(const at::Tensor& input, std::vector<std::int64_t> input_counts,
                             const at::Tensor& output, std::vector<std::int64_t> output_counts) {
  announce({OpKind::all_to_all, 0});
  for (auto& count : input_counts) count *= input.element_size();
  for (auto& count : output_counts) count *= output.element_size();
  auto sent = as_bytes(input);
  auto received = as_bytes(output);
  finish(gloo_->alltoall_base(received, sent, output_counts, input_counts,
                              options<c10d::AllToAllOptions>()),
         input, trace::uneven);
}

void ShmCollectives::run(const std::shared_ptr<shm::Task>& task) {
  pipeline_.submit(task, shm::Driver::caller);
  task->synchronize(timeout_);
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
