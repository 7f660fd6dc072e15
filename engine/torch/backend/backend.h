// torch.distributed's "brigade" backend.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>

#include "torch/backend/operation.h"
#include "torch/backend/queue.h"
#include "transport/group.h"

namespace brigade::backend {

class Links;

struct BackendOptions final : c10d::Backend::Options {
  explicit BackendOptions(std::chrono::milliseconds timeout)
      : c10d::Backend::Options("brigade", timeout) {}
  // A ProcessGroupNCCL::Options, if the user gave one.
  c10::intrusive_ptr<c10d::Backend::Options> nccl;
};

// It serves one generation of its group. Host tensors go over a channel of that group (links.h),
// and CUDA tensors to torch's NCCL. backend.cpp has the group's life and launch(); the files
// calls_*.cpp describe each call to it.
//
// Any thread may call it. A bad argument is a UsageError from the call. Other errors come from the
// work's wait(), and one that involves a peer breaks the group for good.
class Backend final : public c10d::Backend {
 public:
  // Collective. `options` is null, ours or NCCL's. The `parent` is null, or has all the members.
  Backend(const TorchStore& store, std::shared_ptr<Group> group,
          const c10::intrusive_ptr<Options>& options, Backend* parent);
  ~Backend() override;

  const std::string getBackendName() const override { return "brigade"; }
  c10::intrusive_ptr<Options> getBackendOptions() override;
  void setTimeout(std::chrono::milliseconds timeout) override;
  void setGroupUid(const std::string& uid) override;
  void eagerConnectSingleDevice(at::Device device) override;
  // Told the device that the call above binds the backend to.
  std::function<void(at::Device)> on_bound;
  // Every rank counts its collectives from zero, so there is nothing to agree on.
  void setSequenceNumberForGroup() override {}
  std::uint64_t getSequenceNumberForGroup() override { return sequence_; }

  bool supportsSplitting() const override { return true; }
  c10::intrusive_ptr<c10d::Backend> split(const TorchStore& store, const std::vector<int>& ranks,
                                          const c10::intrusive_ptr<Options>& options) override;

  // NCCL needs its sends and receives in batches. Elsewhere each keeps a work of its own.
  bool supportsCoalescing() const override { return has_nccl_; }
  void startCoalescing() override;
  WorkPtr endCoalescing() override;

  const std::shared_ptr<Group>& group() const { return group_; }
  // How many floating-point elements this rank has given to its peers, or received in messages.
  // Broadcasts, which average nothing, are left out.
  std::int64_t exchanged() const { return exchanged_; }
  // Opens now what the first collective of host tensors would. Collective, before any other call.
  void connect();
  // Waits for every member, outside the order of the collectives. The watchdog cannot see a new
  // group wait for its members, so the ranks that are about to make one meet here first.
  void meet();
  // Ends the backend, once its pending operations have finished.
  void shutdown() override { end(true); }
  // Fails those operations, and aborts the whole group, with its wrappers' channels.
  void abort() override;
  // For a process that exits, or a group that is made again. It ends the backend alone, and leaves
  // NCCL's part to the caller to abort. If the program has `failed`, so do the pending operations.
  void leave(bool failed);
  // torch's own backend, which takes the CUDA tensors. Null until one has come, and after the end.
  c10::intrusive_ptr<c10d::Backend> nccl();
  // What the user has given for that backend, or null.
  const c10::intrusive_ptr<Options>& nccl_options() const { return nccl_options_; }
  void extend_nccl_timeout(std::chrono::milliseconds by);

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  WorkPtr allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  WorkPtr allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& options) override;
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override;
  WorkPtr reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                         const c10d::ReduceScatterOptions& options) override;
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override;
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override;

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override;
  WorkPtr allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& options) override;
  WorkPtr allgather_coalesced(std::vector<Tensors>& outputs, Tensors& inputs,
                              const c10d::AllgatherOptions& options) override;
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) override;
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override;
  WorkPtr gather(std::vector<Tensors>& outputs, Tensors& inputs,
                 const c10d::GatherOptions& options) override;
  WorkPtr scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                  const c10d::ScatterOptions& options) override;
  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input,
                        std::vector<std::int64_t>& output_rows,
                        std::vector<std::int64_t>& input_rows,
                        const c10d::AllToAllOptions& options) override;
  WorkPtr alltoall(Tensors& outputs, Tensors& inputs,
                   const c10d::AllToAllOptions& options) override;

  WorkPtr send(Tensors& tensors, int peer, int tag) override;
  WorkPtr recv(Tensors& tensors, int peer, int tag) override;
  WorkPtr recvAnysource(Tensors& tensors, int tag) override;
  WorkPtr barrier(const c10d::BarrierOptions& options) override;
  void monitoredBarrier(const c10d::BarrierOptions& options, bool wait_for_all) override;

 private:
  // What was launched between startCoalescing and endCoalescing.
  struct Batch {
    std::vector<WorkPtr> works;
    std::vector<Staging> stagings;
    bool on_nccl = false;
  };

  void end(bool with_nccl);
  std::chrono::milliseconds timeout() const { return group_->generation->timeout; }
  // Every operation passes here, whoever carries it out.
  WorkPtr launch(Operation operation, const Delegate& delegate = {});
  WorkPtr launch_in_turn(std::shared_ptr<Links> links, Operation operation);
  WorkPtr launch_on_gloo(Links& links, const Operation& operation, const Delegate& delegate);
  WorkPtr launch_on_nccl(Links& links, c10d::Backend& nccl, const Operation& operation,
                         const Delegate& delegate);
  std::shared_ptr<Links> links();
  std::shared_ptr<Links> links_if_open();

  const pid_t process_ = getpid();
  const c10::intrusive_ptr<Options> nccl_options_;
  const std::shared_ptr<Group> group_;
  const std::shared_ptr<Queue> queue_;
  bool has_nccl_ = false;
  std::atomic<std::uint64_t> sequence_{0};
  std::atomic<std::int64_t> exchanged_{0};

  std::mutex mutex_;
  std::shared_ptr<Links> links_;  // null once the group has ended
  std::optional<Batch> batch_;
};

}  // namespace brigade::backend
