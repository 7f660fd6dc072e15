// The calls that move values without combining them.
#include <brigade/error.h>

#include <numeric>
#include <utility>

#include "core/caller.h"
#include "torch/backend/arguments.h"
#include "torch/backend/backend.h"
#include "torch/backend/gpu_work.h"
#include "torch/internals.h"

namespace brigade::backend {
namespace {

using c10d::OpType;
using Counts = std::vector<std::int64_t>;

Operation allgather_each(OpType type, const Tensors& outputs, const Tensors& inputs, int size,
                         const c10d::AllgatherOptions& options) {
  auto operation = make_operation(type, "brigade:all_gather", options);
  require_count(operation, outputs.size(), inputs.size());
  for (std::size_t i = 0; i < inputs.size(); ++i)
    require_size(operation, outputs[i], inputs[i], size);
  operation.inputs = inputs;
  operation.outputs = outputs;
  operation.on_host = [size](Collectives& host, Staging& staged) {
    for (std::size_t i = 0; i < staged.inputs.size(); ++i) {
      host.allgather(staged.inputs[i], rows_of(staged.outputs[i], size));
    }
  };
  return operation;
}

// The root's list, with a tensor for each rank that matches `like`. Other ranks have none.
Tensors roots_list(const Operation& operation, const std::vector<Tensors>& lists,
                   const at::Tensor& like, bool is_root, int size) {
  if (!is_root) {
    for (const auto& list : lists) require_count(operation, list.size(), 0);
    return {};
  }
  require_one(operation, lists.size());
  require_count(operation, lists[0].size(), size);
  for (const auto& tensor : lists[0]) require_size(operation, tensor, like);
  return lists[0];
}

// What each rank's `rows` hold. No rows at all mean equal shares.
Shares shares_of(const Operation& operation, const at::Tensor& tensor, Counts rows, int size) {
  const auto height = tensor.dim() > 0 ? tensor.size(0) : 1;
  if (rows.empty()) rows.assign(size, height / size);
  if (std::ssize(rows) != size || *std::min_element(rows.begin(), rows.end()) < 0 ||
      std::reduce(rows.begin(), rows.end()) != height) {
    throw UsageError(cat(operation.name(), " cannot split ", height, " rows among ", size,
                         " ranks as ", c10::IntArrayRef(rows), "."));
  }
  const auto width = height > 0 ? tensor.numel() / height : 0;
  Shares shares;
  for (const auto count : rows) shares.push_back({count * width, tensor.scalar_type()});
  return shares;
}

Shares shares_of(const Tensors& tensors) {
  Shares shares;
  for (const auto& tensor : tensors) shares.push_back({tensor.numel(), tensor.scalar_type()});
  return shares;
}

Counts sizes_in_bytes(const Tensors& tensors) {
  Counts sizes;
  for (const auto& tensor : tensors) sizes.push_back(static_cast<std::int64_t>(tensor.nbytes()));
  return sizes;
}

// A receive may be shorter than its tensor, whose rest must then stay as it is.
Operation transfer(OpType type, const char* title, const Tensors& tensors, int tag) {
  Operation operation{.type = type, .title = title, .outputs = tensors};
  require_one(operation, tensors.size());
  if (tag < 0) throw UsageError(cat(operation.name(), " was given the negative tag ", tag, "."));
  if (tensors[0].is_cpu() && tag >= Gloo::first_own_tag &&
      tag < Gloo::first_own_tag + Gloo::own_tags) {
    throw UsageError(cat(operation.name(), " was given the tag ", tag, ", but brigade uses the ",
                         Gloo::own_tags, " from ", Gloo::first_own_tag, " on. Choose another."));
  }
  operation.access = type == OpType::SEND ? Access::read : Access::update;
  return operation;
}

Operation with_peer(Operation operation, int peer, int rank, int size) {
  operation.peer = checked_rank(operation, peer, size);
  if (peer == rank && operation.outputs[0].is_cpu()) {
    throw UsageError(cat(operation.name(), " of a host tensor needs another rank than this one."));
  }
  return operation;
}

}  // namespace

WorkPtr Backend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  auto operation = make_operation(OpType::BROADCAST, "brigade:broadcast", options);
  require_one(operation, tensors.size());
  const int root = checked_rank(operation, options.rootRank, size_);
  operation.outputs = tensors;
  operation.access = rank_ == root ? Access::read : Access::write;
  operation.on_host = [root](Collectives& host, Staging& staged) {
    host.broadcast(staged.outputs[0], root);
  };
  return launch(std::move(operation), [&](c10d::Backend& nccl, Staging& staged) {
    return nccl.broadcast(staged.outputs, options);
  });
}

WorkPtr Backend::allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                           const c10d::AllgatherOptions& options) {
  auto operation = make_operation(OpType::ALLGATHER, "brigade:all_gather", options);
  require_one(operation, inputs.size());
  require_one(operation, outputs.size());
  require_count(operation, outputs[0].size(), size_);
  require_size(operation, outputs[0][rank_], inputs[0]);
  for (const auto& output : outputs[0]) require_type(operation, output, inputs[0]);
  operation.inputs = inputs;
  operation.outputs = outputs[0];
  operation.on_host = [rank = rank_](Collectives& host, Staging& staged) {
    if (equal_sizes(staged.outputs)) return host.allgather(staged.inputs[0], staged.outputs);
    as_bytes(staged.outputs[rank]).copy_(as_bytes(staged.inputs[0]));
    for (int root = 0; root < std::ssize(staged.outputs); ++root) {
      host.broadcast(staged.outputs[root], root);
    }
  };
  return launch(std::move(operation), [&](c10d::Backend& nccl, Staging& staged) {
    std::vector<Tensors> lists{staged.outputs};
    return nccl.allgather(lists, staged.inputs, options);
  });
}

// outputs[r][i] becomes rank r's inputs[i].
WorkPtr Backend::allgather_coalesced(std::vector<Tensors>& outputs, Tensors& inputs,
                                     const c10d::AllgatherOptions& options) {
  auto operation = make_operation(OpType::ALLGATHER_COALESCED, "brigade:all_gather", options);
  require_count(operation, outputs.size(), size_);
  for (const auto& list : outputs) {
    require_count(operation, list.size(), inputs.size());
    for (std::size_t i = 0; i < list.size(); ++i) require_size(operation, list[i], inputs[i]);
    operation.outputs.insert(operation.outputs.end(), list.begin(), list.end());
  }
  operation.inputs = inputs;
  operation.on_host = [size = size_](Collectives& host, Staging& staged) {
    const std::size_t count = staged.inputs.size();
    for (std::size_t i = 0; i < count; ++i) {
      Tensors column(size);
      for (int rank = 0; rank < size; ++rank) column[rank] = staged.outputs[rank * count + i];
      host.allgather(staged.inputs[i], column);
    }
  };
  return launch(std::move(operation), [](c10d::Backend&, Staging&) -> WorkPtr {
    throw UsageError("NCCL has no all_gather_coalesced. Use all_gather_into_tensor.");
  });
}

WorkPtr Backend::_allgather_base(at::Tensor& output, at::Tensor& input,
                                 const c10d::AllgatherOptions& options) {
  auto operation = allgather_each(OpType::_ALLGATHER_BASE, {output}, {input}, size_, options);
  return launch(std::move(operation), [&](c10d::Backend& nccl, Staging& staged) {
    return nccl._allgather_base(staged.outputs[0], staged.inputs[0], options);
  });
}

WorkPtr Backend::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                 const c10d::AllgatherOptions& options) {
  auto operation = allgather_each(OpType::COALESCED, outputs, inputs, size_, options);
  return launch(std::move(operation), [&](c10d::Backend& nccl, Staging& staged) {
    return nccl.allgather_into_tensor_coalesced(staged.outputs, staged.inputs, options);
  });
}

WorkPtr Backend::gather(std::vector<Tensors>& outputs, Tensors& inputs,
                        const c10d::GatherOptions& options) {
  auto operation = make_operation(OpType::GATHER, "brigade:gather", options);
  require_one(operation, inputs.size());
  const int root = checked_rank(operation, options.rootRank, size_);
  operation.inputs = inputs;
  operation.outputs = roots_list(operation, outputs, inputs[0], rank_ == root, size_);
  operation.on_host = [root](Collectives& host, Staging& staged) {
    host.gather(staged.inputs[0], staged.outputs, root);
  };
  return launch(std::move(operation), [&](c10d::Backend& nccl, Staging& staged) {
    auto lists = rank_ == root ? std::vector<Tensors>{staged.outputs} : outputs;
    return nccl.gather(lists, staged.inputs, options);
  });
}

WorkPtr Backend::scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                         const c10d::ScatterOptions& options) {
  auto operation = make_operation(OpType::SCATTER, "brigade:scatter", options);
  require_one(operation, outputs.size());
  const int root = checked_rank(operation, options.rootRank, size_);
  operation.inputs = roots_list(operation, inputs, outputs[0], rank_ == root, size_);
  operation.outputs = outputs;
  operation.on_host = [root](Collectives& host, Staging& staged) {
    host.scatter(staged.inputs, staged.outputs[0], root);
  };
  return launch(std::move(operation), [&](c10d::Backend& nccl, Staging& staged) {
    auto lists = rank_ == root ? std::vector<Tensors>{staged.inputs} : inputs;
    return nccl.scatter(staged.outputs, lists, options);
  });
}

WorkPtr Backend::alltoall_base(at::Tensor& output, at::Tensor& input, Counts& output_rows,
                               Counts& input_rows, const c10d::AllToAllOptions& options) {
  auto operation = make_operation(OpType::ALLTOALL_BASE, "brigade:all_to_all", options);
  require_type(operation, output, input);
  auto sent = shares_of(operation, input, input_rows, size_);
  auto received = shares_of(operation, output, output_rows, size_);
  if (sent[rank_].count != received[rank_].count) {
    throw UsageError(cat("all_to_all would send this rank ", sent[rank_].count,
                         " of its own elements, but has room for ", received[rank_].count, "."));
  }
  operation.inputs = {input};
  operation.outputs = {output};
  operation.on_host = [sent, received](Collectives& host, Staging& staged) {
    const auto& source = staged.inputs[0];
    host.all_to_all(source.is_alias_of(staged.outputs[0]) ? source.clone() : source, sent,
                    staged.outputs[0], received);
  };
  return launch(std::move(operation), [&](c10d::Backend& nccl, Staging& staged) {
    return nccl.alltoall_base(staged.outputs[0], staged.inputs[0], output_rows, input_rows,
                              options);
  });
}

WorkPtr Backend::alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) {
  auto operation = make_operation(OpType::ALLTOALL, "brigade:all_to_all", options);
  require_count(operation, inputs.size(), size_);
  require_count(operation, outputs.size(), size_);
  require_size(operation, outputs[rank_], inputs[rank_]);
  operation.inputs = inputs;
  operation.outputs = outputs;
  operation.on_host = [](Collectives& host, Staging& staged) {
    const auto sizes = sizes_in_bytes(staged.outputs);
    const auto received = at::empty({std::reduce(sizes.begin(), sizes.end())}, at::kByte);
    host.all_to_all(at::cat(as_bytes(staged.inputs)), shares_of(staged.inputs), received,
                    shares_of(staged.outputs));
    const auto parts = received.split_with_sizes(sizes);
    for (std::size_t i = 0; i < parts.size(); ++i) as_bytes(staged.outputs[i]).copy_(parts[i]);
  };
  return launch(std::move(operation), [&](c10d::Backend& nccl, Staging& staged) {
    return nccl.alltoall(staged.outputs, staged.inputs, options);
  });
}

WorkPtr Backend::send(Tensors& tensors, int peer, int tag) {
  auto operation = transfer(OpType::SEND, "brigade:send", tensors, tag);
  return launch(with_peer(operation, peer, rank_, size_),
                [&](c10d::Backend& carrier, Staging& staged) {
                  return carrier.send(staged.outputs, peer, tag);
                });
}

WorkPtr Backend::recv(Tensors& tensors, int peer, int tag) {
  auto operation = transfer(OpType::RECV, "brigade:recv", tensors, tag);
  return launch(with_peer(operation, peer, rank_, size_),
                [&](c10d::Backend& carrier, Staging& staged) {
                  return carrier.recv(staged.outputs, peer, tag);
                });
}

WorkPtr Backend::recvAnysource(Tensors& tensors, int tag) {
  auto operation = transfer(OpType::RECVANYSOURCE, "brigade:recv", tensors, tag);
  return launch(std::move(operation), [&](c10d::Backend& carrier, Staging& staged) {
    return carrier.recvAnysource(staged.outputs, tag);
  });
}

WorkPtr Backend::barrier(const c10d::BarrierOptions& options) {
  auto operation = make_operation(OpType::BARRIER, "brigade:barrier", options);
  if (has_nccl_ && !options.device_ids.empty()) {
    operation.device = {at::kCUDA, static_cast<c10::DeviceIndex>(options.device_ids[0])};
  } else if (has_nccl_) {
    operation.device = getBoundDeviceId().value_or(operation.device);
  }
  // Scripts count on NCCL's barrier to wait for the work that they have queued on their GPUs.
  const auto stream =
      has_nccl_ && operation.device.is_cpu() ? internals::cuda_stream_in_use() : std::nullopt;
  const auto queued = stream ? std::make_shared<StreamMark>(*stream) : nullptr;
  const auto timeout = operation.timeout.count() > 0 ? operation.timeout : this->timeout();
  operation.on_host = [queued, timeout, group = group_](Collectives& host, Staging&) {
    if (Fault fault; queued) {
      const Blocked for_the_gpu(false);
      const Membership& members = group->members;
      const auto late = [&] {
        return members.describe(members.rank) +
               " is in a barrier, but its GPU did not finish its work";
      };
      wait_until([&] { return queued->has_passed(); }, late, members.wait_policy.within(timeout),
                 fault);
    }
    host.barrier();
  };
  return launch(std::move(operation),
                [&](c10d::Backend& nccl, Staging&) { return nccl.barrier(options); });
}

void Backend::monitoredBarrier(const c10d::BarrierOptions& options, bool wait_for_all) {
  auto operation = make_operation(OpType::BARRIER, "brigade:monitored_barrier", options);
  operation.async = false;
  operation.on_gloo = [wait_for_all](c10d::Backend& gloo, std::chrono::milliseconds timeout) {
    c10d::BarrierOptions chosen;
    chosen.timeout = timeout;  // Gloo's own, which is what finds the late ranks
    gloo.monitoredBarrier(chosen, wait_for_all);
  };
  launch(std::move(operation));
}

}  // namespace brigade::backend
