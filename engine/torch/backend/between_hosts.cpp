#include "torch/backend/between_hosts.h"

#include <utility>

namespace brigade::backend {
namespace {

using hierarchical::Arrays;
using hierarchical::Pattern;

std::vector<void*> addresses_of(const Tensors& tensors) {
  std::vector<void*> addresses(tensors.size());
  for (std::size_t i = 0; i < tensors.size(); ++i) addresses[i] = tensors[i].data_ptr();
  return addresses;
}

Tensors joined(Tensors tensors, const at::Tensor& another) {
  tensors.push_back(another);
  return tensors;
}

}  // namespace

void BetweenHosts::allreduce(const at::Tensor& data, const ReduceKernel& kernel,
                             std::optional<int> root) {
  run({OpKind::allreduce, static_cast<std::uint64_t>(data.numel()), detail_of(kernel, root)},
      reduction(Pattern::allreduce, {data}, {data.data_ptr()}, kernel), {data});
}

void BetweenHosts::reduce_scatter_apart(const Tensors& inputs, const at::Tensor& output,
                                        const ReduceKernel& kernel) {
  std::vector<void*> outputs(inputs.size());
  outputs[members_.rank] = output.data_ptr();
  run({OpKind::reduce_scatter, static_cast<std::uint64_t>(output.numel()), kernel.name()},
      reduction(Pattern::reduce_scatter, inputs, std::move(outputs), kernel),
      joined(inputs, output));
}

void BetweenHosts::allgather_apart(const at::Tensor& input, const Tensors& outputs) {
  run({OpKind::allgather, input.nbytes(), cat("bytes of ", name_of(input.scalar_type()))},
      Arrays::all_gather(input.const_data_ptr(), addresses_of(outputs), input.nbytes()),
      joined(outputs, input));
}

void BetweenHosts::broadcast(const at::Tensor& data, int root) {
  run({OpKind::broadcast, data.nbytes(),
       cat("bytes from ", members_.global_ranks[root], ", ", name_of(data.scalar_type()))},
      Arrays::broadcast(data.data_ptr(), data.nbytes(), root, members_.rank), {data});
}

void BetweenHosts::announce(const Header& header) { run(header, Arrays::barrier(), {}); }

// Ranks that are each alone on a host send their values as they are, which may be narrower.
Arrays BetweenHosts::reduction(Pattern pattern, const Tensors& inputs, std::vector<void*> outputs,
                               const ReduceKernel& kernel) const {
  std::vector<const void*> addresses(inputs.size());
  for (std::size_t i = 0; i < inputs.size(); ++i) addresses[i] = inputs[i].const_data_ptr();
  const std::size_t bytes = inputs[0].itemsize();
  const bool alone = hosts_.topology().all_alone();
  const std::size_t partial_bytes = alone ? bytes : kernel.partial_bytes();
  return {{.pattern = pattern,
           .count = static_cast<std::size_t>(inputs[0].numel()),
           .input_bytes = bytes,
           .partial_bytes = partial_bytes,
           .result_bytes = bytes,
           .converts = partial_bytes != bytes},
          std::move(addresses),
          std::move(outputs),
          std::bind_front(&ReduceKernel::combine_ranks, kernel),
          [kernel, alone, ranks = members_.size()](auto partials, void* output, std::size_t count) {
            if (alone) return kernel(partials, {&output, 1}, count);
            kernel.combine_hosts(partials, output, count, ranks);
          }};
}

void BetweenHosts::run(const Header& header, Arrays payload, Tensors tensors) {
  payload.input_owner = payload.result_owner = std::make_shared<Tensors>(std::move(tensors));
  const Op op = ops_.queue(header);
  ops_.log.start(op.ticket);
  try {
    const auto look_for_deaths = [this] { ops_.log.check_neighbours(); };
    hosts_.run(op.header, payload, members_.wait_policy.within(timeout_).checking(look_for_deaths),
               fault_);
  } catch (const std::exception&) {
    ops_.fail(std::current_exception());
    throw;
  }
  ops_.log.complete(op.ticket);
}

}  // namespace brigade::backend
