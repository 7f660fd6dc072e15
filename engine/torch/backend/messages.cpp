#include "torch/backend/messages.h"

#include "core/caller.h"

namespace brigade::backend {

trace::Call call_of(const Operation& operation, std::string& detail) {
  const Tensors& tensors = operation.inputs.empty() ? operation.outputs : operation.inputs;
  std::uint64_t count = 0;
  for (const auto& tensor : tensors) count += tensor.numel();
  if (!tensors.empty()) detail = name_of(tensors.front().scalar_type());
  return {operation.name(), count, detail};
}

trace::OpLog& Messages::op_log(int sender, int receiver) {
  const std::lock_guard lock(mutex_);
  return op_logs_.try_emplace({sender, receiver}, members_, carrier_, sender, receiver)
      .first->second;
}

// A receive from any rank waits on an op log from this rank to itself.
Messages::Message::Message(std::shared_ptr<Messages> owner, const Operation& operation)
    : owner_(std::move(owner)),
      call_(call_of(operation, detail_)),
      timeout_(operation.timeout),
      peer_(operation.peer),
      from_anyone_(operation.type == c10d::OpType::RECVANYSOURCE),
      op_log_(operation.type == c10d::OpType::SEND
                  ? owner_->op_log(owner_->members_.rank, operation.peer)
                  : owner_->op_log(from_anyone_ ? owner_->members_.rank : operation.peer,
                                   owner_->members_.rank)),
      ticket_(op_log_.queue(call_)) {
  op_log_.start(ticket_);
}

Messages::Message::~Message() {
  if (!ended_) op_log_.complete(ticket_);
}

WorkPtr Messages::Message::start(const std::function<WorkPtr()>& launch) {
  if (!from_anyone_) owner_->gloo_->watch(peer_);
  try {
    return launch();
  } catch (const std::exception& cause) {
    op_log_.await(ticket_);
    const auto error = std::make_exception_ptr(
        owner_->gloo_->failure(cause.what(), from_anyone_ ? std::nullopt : std::optional(peer_)));
    fail(error);
    std::rethrow_exception(error);
  }
}

void Messages::Message::wait(const WorkPtr& work, std::chrono::milliseconds timeout) {
  const Membership& members = owner_->members_;
  const auto timeout_message = [&](std::span<const int> /*missing*/) {
    return members.describe_stall(
        call_.operation,
        cat(from_anyone_ ? "the sender" : members.describe(peer_), " did not arrive"));
  };
  const auto wait_policy = members.wait_policy.within(timeout > kNoTimeout ? timeout : timeout_);
  const auto request =
      owner_->gloo_->follow_message(work, from_anyone_ ? std::nullopt : std::optional(peer_));
  op_log_.await(ticket_);
  const Blocked blocked(timeout <= kNoTimeout);
  Fault fault;
  try {
    wait_for(*request, WaitKind::arrival, timeout_message, wait_policy, fault);
  } catch (const std::exception&) {
    fail(fault.error());
    if (!is_a<PeerError>(fault.error())) owner_->gloo_->hang_up();
    throw;
  }
  complete(*work);
}

void Messages::Message::complete(const c10d::Work& work) {
  ended_ = true;
  op_log_.stop_waiting();
  op_log_.complete(ticket_);
  if (!from_anyone_) return;
  // The sender has counted it on the pair's op log.
  trace::OpLog& pair = owner_->op_log(work.sourceRank(), owner_->members_.rank);
  const trace::Ticket ticket = pair.queue(call_);
  pair.start(ticket);
  pair.complete(ticket);
}

void Messages::Message::fail(const std::exception_ptr& error) {
  ended_ = true;
  op_log_.fail(error);
}

}  // namespace brigade::backend
