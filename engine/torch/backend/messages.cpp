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

std::exception_ptr Messages::Message::fail(const std::string& place, const std::string& cause) {
  ended_ = true;
  await();
  auto error = gloo_failure(place, cause + owner_->members_.patience.explanation());
  lane_.fail(error);
  return error;
}

}  // namespace brigade::backend
