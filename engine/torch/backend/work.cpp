#include "torch/backend/work.h"

#include <brigade/error.h>

#include <algorithm>
#include <utility>

#include "torch/backend/cascade.h"
#include "torch/gil.h"

namespace brigade::backend {
namespace {

c10::intrusive_ptr<c10::ivalue::Future> future_of_tensors(std::vector<c10::Device> devices = {}) {
  return c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::move(devices));
}

// NCCL returns no work for what it has put on the caller's own stream.
std::vector<WorkPtr> without_nulls(std::vector<WorkPtr> works) {
  std::erase_if(works, [](const WorkPtr& work) { return !work; });
  return works;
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
  auto fresh = future_of_tensors();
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

DelegatedWork::DelegatedWork(int rank, c10d::OpType type, std::vector<WorkPtr> parts,
                             std::vector<Staging> stagings, Tensors outputs,
                             std::unique_ptr<Messages::Message> message)
    : Work(rank, type),
      parts_(without_nulls(std::move(parts))),
      outputs_(std::move(outputs)),
      is_message_(message != nullptr),
      stagings_(std::move(stagings)),
      message_(std::move(message)) {}

bool DelegatedWork::isCompleted() {
  if (Work::isCompleted()) return true;
  if (is_message_) return false;
  const auto completed = [](const WorkPtr& part) { return part->isCompleted(); };
  return std::all_of(parts_.begin(), parts_.end(), completed) && wait(kNoTimeout);
}

bool DelegatedWork::wait(std::chrono::milliseconds timeout) {
  require_process(process_);
  const WithoutGil released;
  const std::lock_guard lock(waiting_);
  // A second wait on Gloo's receive would be for a second message.
  if (!Work::isCompleted()) {
    if (is_message_) {
      wait_for_message(timeout);
    } else if (!std::ranges::all_of(parts_,
                                    [&](const auto& part) { return part->wait(timeout); })) {
      return false;
    }
    for (auto& staging : stagings_) staging.copy_back();
    finish();
  }
  if (const auto error = exception()) std::rethrow_exception(error);
  return true;
}

void DelegatedWork::wait_for_message(std::chrono::milliseconds timeout) {
  const auto message = std::move(message_);
  try {
    message->wait(parts_.front(), timeout);
  } catch (const Error&) {
    finish(std::current_exception());
    throw;
  } catch (const std::exception& error) {  // Ctrl-C, which Python can raise only once
    finish(std::make_exception_ptr(Error(cat("a wait was cut short: ", error.what()))));
    throw;
  }
}

void DelegatedWork::abort() {
  for (const auto& part : parts_) part->abort();
}

// On a GPU, waiting only orders the current stream, and the future carries that order on.
c10::intrusive_ptr<c10::ivalue::Future> DelegatedWork::getFuture() {
  if (outputs_.empty() || !outputs_.front().is_cuda()) {
    throw UsageError("a send, a receive or a batch of host tensors has no future. Use wait().");
  }
  wait(kNoTimeout);
  auto future = future_of_tensors({outputs_.front().device()});
  future->markCompleted(outputs_);
  return future;
}

}  // namespace brigade::backend
