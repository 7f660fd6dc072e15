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

// Between any hosts, on Gloo. Lists have a tensor for each rank, all of one size unless stated.
class Collectives {
 public:
  // For one operation, whose `name` appears in errors.
  Collectives(const Gloo& gloo, const Membership& members, Fault& fault, trace::OpLog& op_log,
              const char* name, std::chrono::milliseconds timeout)
      : members_(members),
        timeout_(timeout),
        gloo_(gloo),
        fault_(fault),
        op_log_(op_log),
        name_(name) {}
  virtual ~Collectives() = default;

  // For a reduce, the ranks also check that they mean the same `root`, if they can.
  virtual void allreduce(const at::Tensor& data, const ReduceKernel& kernel,
                         std::optional<int> root = {});
  virtual void reduce_scatter(const Tensors& inputs, const at::Tensor& output,
                              const ReduceKernel& kernel);
  virtual void allgather(const at::Tensor& input, const Tensors& outputs);
  virtual void broadcast(const at::Tensor& data, int root);
  virtual void barrier();

  // Only the root's `data` changes.
  void reduce(const at::Tensor& data, const ReduceKernel& kernel, int root);
  void sparse_sum(const at::Tensor& data);
  void gather(const at::Tensor& input, const Tensors& outputs, int root);
  void scatter(const Tensors& inputs, const at::Tensor& output, int root);
  // The counts are how many elements go to each rank, and come from it.
  void all_to_all(const at::Tensor& input, std::vector<std::int64_t> input_counts,
                  const at::Tensor& output, std::vector<std::int64_t> output_counts);
  void monitored_barrier(bool wait_for_all);

 protected:
  // Comes before an operation that only Gloo can carry.
  virtual void announce(const Header& /*header*/) {}

  const Membership& members_;
  const std::chrono::milliseconds timeout_;

 private:
  template <class Options>
  Options options() const;
  // The task is recorded with the size and type of `model`, and `note` after those.
  void finish(c10::intrusive_ptr<c10d::Work> work, const at::Tensor& model,
              std::string_view note = {});
  std::string rooted(int root) const;
  void reduce_blocks(const at::Tensor& blocks, const at::Tensor& output,
                     const ReduceKernel& kernel);

  const Gloo& gloo_;
  Fault& fault_;
  trace::OpLog& op_log_;
  const char* name_;
};

// On one host, where those that training spends its time in go through shared memory.
class ShmCollectives final : public Collectives {
 public:
  ShmCollectives(const Collectives& others, shm::Pipeline& pipeline)
      : Collectives(others), pipeline_(pipeline) {}

  void allreduce(const at::Tensor& data, const ReduceKernel& kernel,
                 std::optional<int> root = {}) override;
  void reduce_scatter(const Tensors& inputs, const at::Tensor& output,
                      const ReduceKernel& kernel) override;
  void allgather(const at::Tensor& input, const Tensors& outputs) override;
  void broadcast(const at::Tensor& data, int root) override;
  void barrier() override;

 private:
  void announce(const Header& header) override;

  void run(const std::shared_ptr<shm::Task>& task);

  shm::Pipeline& pipeline_;
};

}  // namespace brigade::backend
