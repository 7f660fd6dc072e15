// Collectives on contiguous host tensors. Each returns when it has finished.
//
// Only the thread whose turn it is in the queue calls them. One that fails sets the group's fault,
// and throws.
#pragma once

#include <chrono>
#include <vector>

#include "torch/backend/reduce_kernel.h"
#include "torch/gloo.h"
#include "transport/shm/pipeline.h"

namespace brigade::backend {

using Tensors = std::vector<at::Tensor>;

// A contiguous tensor as a row of bytes, which Gloo moves whatever the type.
at::Tensor as_bytes(const at::Tensor& tensor);
Tensors as_bytes(Tensors tensors);

// What one rank sends to another in an all-to-all.
struct Share {
  std::int64_t count = 0;
  at::ScalarType type{};
};
using Shares = std::vector<Share>;

// One operation of a group.
struct Call {
  const Gloo& gloo;
  const Membership& members;
  Fault& fault;
  trace::OpLog& gloo_log;
  const char* name;  // in errors
  std::chrono::milliseconds timeout;
};

// What every group has: the calls that only Gloo carries, and those made of others. Lists have a
// tensor for each rank, all of one size unless stated.
class Collectives {
 public:
  explicit Collectives(const Call& call)
      : members_(call.members),
        timeout_(call.timeout),
        fault_(call.fault),
        gloo_(call.gloo),
        op_log_(call.gloo_log),
        name_(call.name) {}
  virtual ~Collectives() = default;

  // For a reduce, the ranks also check that they mean the same `root`.
  virtual void allreduce(const at::Tensor& data, const ReduceKernel& kernel,
                         std::optional<int> root = {}) = 0;
  // In these two, inputs and outputs may overlap in any way.
  void reduce_scatter(const Tensors& inputs, const at::Tensor& output, const ReduceKernel& kernel);
  void allgather(const at::Tensor& input, const Tensors& outputs);
  virtual void broadcast(const at::Tensor& data, int root) = 0;
  void barrier() { announce({OpKind::barrier, 0}); }

  // Only the root's `data` changes.
  void reduce(const at::Tensor& data, const ReduceKernel& kernel, int root);
  void sparse_sum(const at::Tensor& data);
  void gather(const at::Tensor& input, const Tensors& outputs, int root);
  void scatter(const Tensors& inputs, const at::Tensor& output, int root);
  // The shares go to each rank and come from it, and lie in order in `input` and `output`. A
  // sender and a receiver that disagree on one are a MismatchError on all ranks.
  void all_to_all(const at::Tensor& input, const Shares& sent, const at::Tensor& output,
                  const Shares& received);

 protected:
  // The single tensor is this rank's own of the list, or else overlaps none of them.
  virtual void reduce_scatter_apart(const Tensors& inputs, const at::Tensor& output,
                                    const ReduceKernel& kernel) = 0;
  virtual void allgather_apart(const at::Tensor& input, const Tensors& outputs) = 0;
  // The ranks meet, and compare their calls. Gloo checks nothing, so this comes before its own.
  virtual void announce(const Header& header) = 0;
  std::string detail_of(const ReduceKernel& kernel, std::optional<int> root) const;

  const Membership& members_;
  const std::chrono::milliseconds timeout_;
  Fault& fault_;

 private:
  template <class Options>
  Options options() const;
  // The task is recorded with the size and type of `model`, and `note` after those.
  void finish(c10::intrusive_ptr<c10d::Work> work, const at::Tensor& model,
              std::string_view note = {});
  std::string rooted(int root) const;
  void compare_shares(const Shares& sent, const Shares& received);
  // Every rank's numbers, one rank after another.
  std::vector<std::int64_t> allgather_numbers(std::vector<std::int64_t> mine);

  const Gloo& gloo_;
  trace::OpLog& op_log_;
  const char* name_;
};

// On one host, where those that training spends its time in go through shared memory.
class ShmCollectives final : public Collectives {
 public:
  ShmCollectives(const Call& call, shm::Pipeline& pipeline)
      : Collectives(call), pipeline_(pipeline) {}

  void allreduce(const at::Tensor& data, const ReduceKernel& kernel,
                 std::optional<int> root = {}) override;
  void broadcast(const at::Tensor& data, int root) override;

 private:
  void reduce_scatter_apart(const Tensors& inputs, const at::Tensor& output,
                            const ReduceKernel& kernel) override;
  void allgather_apart(const at::Tensor& input, const Tensors& outputs) override;
  void announce(const Header& header) override;

  void run(const std::shared_ptr<shm::Task>& task);

  shm::Pipeline& pipeline_;
};

}  // namespace brigade::backend
