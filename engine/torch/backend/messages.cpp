#include "torch/backend/messages.h"

namespace brigade::backend {

trace::Call call_of(const Operation& operation, std::string& detail) {
  const Tensors& tensors = operation.inputs.empty() ? operation.outputs : operation.inputs;
  std::uint64_t count = 0;
  for (const auto& tensor : tensors) count += tensor.numel();
  if (!tensors.empty()) detail = name_of(tensors.front().scalar_type());
  return {operation.name(), count, detail};
}

trace::Lane& Messages::lane(int sender, int receiver) {
  const std::lock_guard lock(mutex_);
  return lanes_.try_emplace({sender, receiver}, members_, carrier_, sender, receiver).first->second;
}

// A receive from any rank waits on a lane from this rank to itself.
Messages::Message::Message(std::shared_ptr<Messages> owner, const Operation& operation)
    : owner_(std::move(owner)),
      call_(call_of(operation, detail_)),
      timeout_(operation.timeout),
      peer_(operation.peer),
      from_anyone_(operation.type == c10d::OpType::RECVANYSOURCE),
      lane_(operation.type == c10d::OpType::SEND
                ? owner_->lane(owner_->members_.rank, operation.peer)
                : owner_->lane(from_anyone_ ? owner_->members_.rank : operation.peer,
                               owner_->members_.rank)),
      ticket_(lane_.queue(call_)) {
  lane_.start(ticket_);
}

Messages::Message::~Message() {
  if (!ended_) lane_.complete(ticket_);
}

WorkPtr Messages::Message::start(const std::function<WorkPtr()>& launch) {
  try {
    return launch();
  } catch (const std::exception& cause) {
    lane_.await(ticket_);
    const auto error = std::make_exception_ptr(owner_->gloo_->failure(cause.what()));
    fail(error);
    std::rethrow_exception(error);
  }
}

void Messages::Message::wait(const WorkPtr& work, std::chrono::milliseconds timeout) {
  const Membership& members = owner_->members_;
  const auto lateness = [&](std::span<const int> /*missing*/) {
    return cat(members.describe(members.rank), " is in ", call_.operation, " of group \"",
               members.name, "\", but ", from_anyone_ ? "the sender" : members.describe(peer_),
               " did not arrive");
  };
  Patience patience = members.patience;
  patience.timeout = timeout > kNoTimeout ? timeout : timeout_;
  const auto request = owner_->gloo_->follow_message(work);
  lane_.await(ticket_);
  Fault fault;
  try {
    wait_for(*request, Phase::arrival, lateness, patience, fault);
  } catch (const std::exception&) {
    fail(fault.error());
    if (!is_a<PeerError>(fault.error())) owner_->gloo_->hang_up();
    throw;
  }
  complete(*work);
}

void Messages::Message::complete(const c10d::Work& work) {
  ended_ = true;
  lane_.stop_waiting();
  lane_.complete(ticket_);
  if (!from_anyone_) return;
  // The sender has counted it on the pair's lane.
  trace::Lane& pair = owner_->lane(work.sourceRank(), owner_->members_.rank);
  const trace::Ticket ticket = pair.queue(call_);
  pair.start(ticket);
  pair.complete(ticket);
}

void Messages::Message::fail(const std::exception_ptr& error) {
  ended_ = true;
  lane_.fail(error);
}

}  // namespace brigade::backend
