// The calls that combine the ranks' values.
#include <brigade/error.h>

#include <utility>

#include "torch/backend/arguments.h"
#include "torch/backend/backend.h"

namespace brigade::backend {
namespace {

using c10d::OpType;
using c10d::ReduceOp;

// One of torch's operators, for host tensors.
class HostOperator {
 public:
  // Refuses host tensors that the operator cannot combine.
  HostOperator(const ReduceOp& op, const Tensors& tensors) {
    constexpr std::array operators{Operator::sum, Operator::avg,  Operator::product,
                                   Operator::min, Operator::max,  Operator::band,
                                   Operator::bor, Operator::bxor, Operator::sum};
    if (op.op_ >= operators.size()) throw UsageError("that is not a reduction operator.");
    operator_ = operators.at(op.op_);
    if (op.op_ == ReduceOp::PREMUL_SUM) {
      premul_ = c10::dynamic_intrusive_pointer_cast<c10d::NCCLPreMulSumSupplement>(op.supplement_);
      if (!premul_) throw UsageError("PREMUL_SUM was given no factor.");
    }
    for (const auto& tensor : tensors) {
      if (tensor.is_cpu()) kernel_for(tensor.scalar_type(), operator_);
      if (premul_ && !tensor.is_floating_point() && !tensor.is_complex()) {
        throw UsageError(cat("PREMUL_SUM is not defined for ", name_of(tensor.scalar_type()),
                             " tensors. Convert them, or use another operator."));
      }
    }
  }

  Operator kind() const { return operator_; }

  // What this rank contributes. With PREMUL_SUM each rank has a factor of its own.
  at::Tensor scaled(const at::Tensor& tensor) const {
    if (!premul_) return tensor;
    const auto& factor = premul_->tensor_factor;
    return tensor * (factor.defined() ? factor.item() : premul_->double_factor);
  }
  void scale(const at::Tensor& tensor) const {
    if (premul_) tensor.copy_(scaled(tensor));
  }

 private:
  Operator operator_{};
  c10::intrusive_ptr<c10d::NCCLPreMulSumSupplement> premul_;
};

Operation allreduce_each(OpType type, const Tensors& tensors,
                         const c10d::AllreduceOptions& options) {
  auto operation = make_operation(type, "brigade:all_reduce", options);
  operation.outputs = tensors;
  operation.access = Access::update;
  operation.on_host = [op = HostOperator(options.reduceOp, tensors)](Collectives& host,
                                                                     Staging& staged) {
    for (const auto& tensor : staged.outputs) {
      op.scale(tensor);
      host.allreduce(tensor, op.kind());
    }
  };
  return operation;
}

Operation reduce_scatter_each(OpType type, const Tensors& outputs, const Tensors& inputs, int size,
                              const c10d::ReduceScatterOptions& options) {
  auto operation = make_operation(type, "brigade:reduce_scatter", options);
  require_count(operation, outputs.size(), inputs.size());
  for (std::size_t i = 0; i < inputs.size(); ++i)
    require_size(operation, inputs[i], outputs[i], size);
  operation.inputs = inputs;
  operation.outputs = outputs;
  operation.on_host = [size, op = HostOperator(options.reduceOp, inputs)](Collectives& host,
                                                                          Staging& staged) {
    for (std::size_t i = 0; i < staged.inputs.size(); ++i) {
      host.reduce_scatter(rows_of(op.scaled(staged.inputs[i]), size), staged.outputs[i], op.kind());
    }
  };
  return operation;
}

}  // namespace

WorkPtr Backend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  if (tensors.size() == 1 && tensors[0].is_sparse()) return allreduce_sparse(tensors, options);
  auto operation = allreduce_each(OpType::ALLREDUCE, tensors, options);
  require_one(operation, tensors.size());
  return launch(std::move(operation), [&](c10d::Backend& nccl, Staging& staged) {
    return nccl.allreduce(staged.outputs, options);
  });
}

WorkPtr Backend::allreduce_coalesced(Tensors& tensors,
                                     const c10d::AllreduceCoalescedOptions& options) {
  auto operation = allreduce_each(OpType::ALLREDUCE_COALESCED, tensors, options);
  return launch(std::move(operation), [&](c10d::Backend& nccl, Staging& staged) {
    return nccl.allreduce_coalesced(staged.outputs, options);
  });
}

WorkPtr Backend::allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) {
  auto operation = make_operation(OpType::_ALLREDUCE_SPARSE, "brigade:sparse_all_reduce", options);
  require_one(operation, tensors.size());
  const auto op = options.reduceOp.op_;
  if (op != ReduceOp::SUM && op != ReduceOp::AVG) {
    throw UsageError("all_reduce of a sparse tensor takes only the operators SUM and AVG.");
  }
  if (op == ReduceOp::AVG && !tensors[0].is_floating_point()) {
    throw UsageError("all_reduce with AVG of a sparse tensor needs a floating-point type.");
  }
  operation.outputs = tensors;
  operation.access = Access::update;
  operation.on_host = [op, size = size_](Collectives& host, Staging& staged) {
    host.sparse_sum(staged.outputs[0]);
    if (op == ReduceOp::AVG) staged.outputs[0].div_(size);
  };
  return launch(std::move(operation), [&](c10d::Backend& nccl, Staging& staged) {
    return nccl.allreduce_sparse(staged.outputs, options);
  });
}

WorkPtr Backend::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  auto operation = make_operation(OpType::REDUCE, "brigade:reduce", options);
  require_one(operation, tensors.size());
  const int root = checked_rank(operation, options.rootRank, size_);
  operation.outputs = tensors;
  operation.access = rank_ == root ? Access::update : Access::read;
  operation.on_host = [root, rank = rank_, op = HostOperator(options.reduceOp, tensors)](
                          Collectives& host, Staging& staged) {
    const auto& tensor = staged.outputs[0];
    if (rank == root) op.scale(tensor);
    host.reduce(rank == root ? tensor : op.scaled(tensor), op.kind(), root);
  };
  return launch(std::move(operation), [&](c10d::Backend& nccl, Staging& staged) {
    return nccl.reduce(staged.outputs, options);
  });
}

WorkPtr Backend::reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                                const c10d::ReduceScatterOptions& options) {
  auto operation = make_operation(OpType::REDUCE_SCATTER, "brigade:reduce_scatter", options);
  require_one(operation, outputs.size());
  require_one(operation, inputs.size());
  require_count(operation, inputs[0].size(), size_);
  require_size(operation, outputs[0], inputs[0][rank_]);
  for (const auto& input : inputs[0]) require_type(operation, input, outputs[0]);
  operation.inputs = inputs[0];
  operation.outputs = outputs;
  operation.on_host = [rank = rank_, op = HostOperator(options.reduceOp, outputs)](
                          Collectives& host, Staging& staged) {
    const auto& output = staged.outputs[0];
    for (auto& input : staged.inputs) input = op.scaled(input);
    if (equal_sizes(staged.inputs)) {
      return host.reduce_scatter(staged.inputs, output, op.kind());
    }
    staged.inputs[rank] = staged.inputs[rank].clone();
    for (int root = 0; root < std::ssize(staged.inputs); ++root) {
      host.reduce(staged.inputs[root], op.kind(), root);
    }
    as_bytes(output).copy_(as_bytes(staged.inputs[rank]));
  };
  return launch(std::move(operation), [&](c10d::Backend& nccl, Staging& staged) {
    std::vector<Tensors> lists{staged.inputs};
    return nccl.reduce_scatter(staged.outputs, lists, options);
  });
}

WorkPtr Backend::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                      const c10d::ReduceScatterOptions& options) {
  auto operation =
      reduce_scatter_each(OpType::_REDUCE_SCATTER_BASE, {output}, {input}, size_, options);
  return launch(std::move(operation), [&](c10d::Backend& nccl, Staging& staged) {
    return nccl._reduce_scatter_base(staged.outputs[0], staged.inputs[0], options);
  });
}

WorkPtr Backend::reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                 const c10d::ReduceScatterOptions& options) {
  auto operation = reduce_scatter_each(OpType::COALESCED, outputs, inputs, size_, options);
  return launch(std::move(operation), [&](c10d::Backend& nccl, Staging& staged) {
    return nccl.reduce_scatter_tensor_coalesced(staged.outputs, staged.inputs, options);
  });
}

}  // namespace brigade::backend
