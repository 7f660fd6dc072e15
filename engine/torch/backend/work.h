// The handles that operations return.
//
// Any thread may wait for one, and gets the operation's error from that wait.
#pragma once

#include <unistd.h>

#include <memory>

#include "torch/backend/messages.h"
#include "torch/backend/operation.h"
#include "torch/backend/queue.h"

namespace brigade::backend {

// Throws in a forked child of `owner`, which has none of its threads and is no rank.
void require_process(pid_t owner);

// A collective on host tensors.
class QueuedWork final : public c10d::Work {
 public:
  QueuedWork(int rank, const Operation& operation, std::uint64_t sequence);

  // Has the queue call `run`, which may throw.
  void start(std::shared_ptr<Queue> queue, std::function<void()> run, bool waits);

  bool wait(std::chrono::milliseconds timeout) override;
  Tensors result() override { return outputs_; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;
  std::uint64_t getSequencenumber() const override { return sequence_; }

  const std::shared_ptr<Queue>& queue() const { return queue_; }
  const std::shared_ptr<Queue::Job>& job() const { return job_; }

 private:
  Queue::Callbacks end(std::exception_ptr error);
  void settle(c10::ivalue::Future& future) const;

  const char* name_;
  const Tensors outputs_;
  const std::uint64_t sequence_;
  const pid_t process_ = getpid();
  std::shared_ptr<Queue> queue_;
  std::shared_ptr<Queue::Job> job_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;  // made on request
};

// Work that Gloo or NCCL has under way, and whose results reach strided outputs in wait().
class DelegatedWork final : public c10d::Work {
 public:
  // With a `message`, the one part is Gloo's send or receive.
  DelegatedWork(int rank, c10d::OpType type, std::vector<WorkPtr> parts,
                std::vector<Staging> stagings, Tensors outputs,
                std::unique_ptr<Messages::Message> message = {});

  bool isCompleted() override;
  bool wait(std::chrono::milliseconds timeout) override;
  void synchronize() override { wait(kNoTimeout); }
  int sourceRank() const override { return parts_.at(0)->sourceRank(); }
  void abort() override;
  Tensors result() override { return outputs_; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;

 private:
  void wait_for_message(std::chrono::milliseconds timeout);

  const std::vector<WorkPtr> parts_;
  const Tensors outputs_;
  const bool is_message_;
  const pid_t process_ = getpid();
  std::mutex waiting_;
  std::vector<Staging> stagings_;
  std::unique_ptr<Messages::Message> message_;
};

}  // namespace brigade::backend
