#include "torch/backend/work.h"

#include <brigade/error.h>

#include <algorithm>
#include <utility>

#include "torch/backend/cascade.h"
#include "torch/gil.h"

namespace brigade::backend {
namespace {

[[noreturn]] void refuse_future() {
  throw UsageError("a send, a receive or a batch of host tensors has no future. Use wait().");
}

}  // namespace

void require_process(pid_t owner) {
  if (getpid() == owner) return;
  throw UsageError(cat("process ", getpid(), " is a forked child of a rank (process ", owner,
                       "), and cannot use that rank's process groups."));
}

QueuedWork::QueuedWork(int rank, const Operation& operation, std::uint64_t sequence)
    : Work(rank, operation.type, operation.title,
           operation.inputs.empty() ? operation.outputs : operation.inputs),
      name_(operation.name()),
      outputs_(operation.outputs),
      sequence_(sequence) {}

void QueuedWork::start(std::shared_ptr<Queue> queue, std::function<void()> run, bool waits) {
  queue_ = std::move(queue);
  // The queue holds the work, and so the tensors, even if the caller drops both.
  auto operation = [self = c10::intrusive_ptr<QueuedWork>::reclaim_copy(this),
                    run = std::move(run)]() mutable {
    try {
      const auto own = std::exchange(run, nullptr);
      self->queue_->fault().check();
      own();
    } catch (const std::exception&) {
      return self->end(std::current_exception());
    }
    return self->end(nullptr);
  };
  const Communicating communicating;
  job_ = queue_->submit(std::move(operation), waits);
}

Queue::Callbacks QueuedWork::end(std::exception_ptr error) {
  if (error &&
      (is_a<PeerError>(error) || is_a<TimeoutError>(error) || is_a<MismatchError>(error))) {
    queue_->abort(error);
  }
  finish(std::move(error));
  const std::lock_guard lock(mutex_);
  if (!future_) return nullptr;
  return [self = c10::intrusive_ptr<QueuedWork>::reclaim_copy(this)] {
    try {
      Cascade::start([&] { self->settle(*self->future_); });
    } catch (const std::exception& error) {
      // Only a bare C++ callback gets here. The others give their error to a future.
      TORCH_WARN("a callback of brigade's ", self->name_, " threw: ", error.what());
    }
  };
}

void QueuedWork::settle(c10::ivalue::Future& future) const {
  if (const auto error = exception()) return future.setError(error);
  future.markCompleted(outputs_);
}

c10::intrusive_ptr<c10::ivalue::Future> QueuedWork::getFuture() {
  require_process(process_);
  auto fresh = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
  {
    const std::lock_guard lock(mutex_);
    if (future_) return future_;
    if (!completed_) return future_ = fresh;
  }
  settle(*fresh);
  return fresh;
}

bool QueuedWork::wait(std::chrono::milliseconds timeout) {
  require_process(process_);
  const WithoutGil released;
  const Communicating communicating;
  if (!queue_->wait(job_, timeout > kNoTimeout ? std::optional(timeout) : std::nullopt)) {
    throw TimeoutError(cat(name_, " #", sequence_, " has not finished within ",
                           describe_seconds(timeout), ". It is still under way."));
  }
  if (const auto error = exception()) std::rethrow_exception(error);
  synchronize();  // tells torch's functional collectives
  return true;
}

MessageWork::MessageWork(int rank, const Operation& operation, WorkPtr gloo, Staging staging,
                         std::unique_ptr<Messages::Message> message)
    : Work(rank, operation.type),
      gloo_(std::move(gloo)),
      outputs_(operation.outputs),
      staging_(std::move(staging)),
      message_(std::move(message)) {}

bool MessageWork::wait(std::chrono::milliseconds timeout) {
  require_process(process_);
  const WithoutGil released;
  const std::lock_guard lock(waiting_);
  // A second wait on Gloo's receive would be for a second message.
  if (const auto message = std::move(message_)) {
    try {
      message->wait(gloo_, timeout);
    } catch (const std::exception&) {
      finish(lasting(std::current_exception()));
      throw;
    }
    staging_.copy_back();
    finish();
  }
  if (const auto error = exception()) std::rethrow_exception(error);
  return true;
}

c10::intrusive_ptr<c10::ivalue::Future> MessageWork::getFuture() { refuse_future(); }

bool BatchWork::isCompleted() {
  const auto completed = [](const WorkPtr& part) { return part->isCompleted(); };
  return std::ranges::all_of(parts_, completed) && wait(kNoTimeout);
}

bool BatchWork::wait(std::chrono::milliseconds timeout) {
  return std::ranges::all_of(parts_, [&](const WorkPtr& part) { return part->wait(timeout); });
}

void BatchWork::abort() {
  for (const auto& part : parts_) part->abort();
}

c10::intrusive_ptr<c10::ivalue::Future> BatchWork::getFuture() { refuse_future(); }

}  // namespace brigade::backend
