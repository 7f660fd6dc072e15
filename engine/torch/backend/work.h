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

// A send or a receive that Gloo has under way. Its result reaches a strided output in wait().
class MessageWork final : public c10d::Work {
 public:
  MessageWork(int rank, const Operation& operation, WorkPtr gloo, Staging staging,
              std::unique_ptr<Messages::Message> message);

  bool wait(std::chrono::milliseconds timeout) override;
  void synchronize() override { wait(kNoTimeout); }
  int sourceRank() const override { return gloo_->sourceRank(); }
  void abort() override { gloo_->abort(); }
  Tensors result() override { return outputs_; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;

 private:
  const WorkPtr gloo_;
  const Tensors outputs_;
  const pid_t process_ = getpid();
  std::mutex waiting_;
  Staging staging_;
  std::unique_ptr<Messages::Message> message_;  // null once it has been waited for
};

// The operations between startCoalescing and endCoalescing, unless all of them were NCCL's.
class BatchWork final : public c10d::Work {
 public:
  BatchWork(int rank, std::vector<WorkPtr> parts)
      : Work(rank, c10d::OpType::COALESCED), parts_(std::move(parts)) {}

  bool isCompleted() override;
  bool wait(std::chrono::milliseconds timeout) override;
  void synchronize() override { wait(kNoTimeout); }
  void abort() override;
  Tensors result() override { return {}; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;

 private:
  const std::vector<WorkPtr> parts_;
};

}  // namespace brigade::backend
