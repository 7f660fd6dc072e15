#include "torch/ddp/mailbox.h"

#include <ATen/ops/empty.h>
#include <brigade/error.h>
#include <pthread.h>

#include <utility>

#include "core/thread.h"

namespace brigade::ddp {
namespace {

constexpr int fan_out = 8;
constexpr std::int64_t announcement = -1;  // as a message's kind

int parent_of(int rank) { return (rank - 1) / fan_out; }

std::size_t weight_of(const Message& message) {
  return sizeof message + (message.body.defined() ? message.body.nbytes() : 0);
}

// The period, the kind and the size of the body.
at::Tensor blank_header() { return at::empty({3}, at::kLong); }

}  // namespace

Mailbox::Mailbox(const TorchStore& store, const Membership& members)
    : members_(members), gloo_(store, members) {
  for (int rank = 1; rank < members_.size(); ++rank) {
    if (parent_of(rank) == members_.rank) children_.push_back(rank);
  }
  if (members_.rank != 0) op_log_.emplace(members_, "buffers", 0, members_.rank);
  thread_ = start_thread("the buffers", [this] { relay(); });
}

Mailbox::~Mailbox() {
  {
    const Lock lock(mutex_);
    closing_ = true;
    if (awaited_) awaited_->abort();
  }
  changed_.notify_all();
  thread_.join();
}

void Mailbox::send(Message message) {
  push(std::move(message));
  wait_for([&] { return queue_.empty(); },
           cat(members_.describe(0), " has run far more forwards than its peers in group \"",
               members_.name, "\", and they did not take its buffers"));
}

void Mailbox::announce(std::int64_t period) { push({period, announcement}); }

std::optional<Message> Mailbox::receive(std::int64_t period) {
  discard_before(period);
  op_log_->record({"receive of rank 0's buffers"}, [&] {
    wait_for([&] { return !queue_.empty(); },
             cat(members_.describe(members_.rank), " is in a training forward, which takes the ",
                 "buffers of group \"", members_.name, "\", but ", members_.describe(0),
                 " did not arrive"));
  });
  const Lock lock(mutex_);
  return queue_.front().period == period ? std::optional(pop()) : std::nullopt;
}

void Mailbox::discard_before(std::int64_t period) {
  const Lock lock(mutex_);
  period_ = period;
  drop_stale();
}

void Mailbox::push(Message message) {
  {
    const Lock lock(mutex_);
    queued_bytes_ += weight_of(message);
    queue_.push_back(std::move(message));
    drop_stale();
  }
  changed_.notify_all();
}

Message Mailbox::pop() {
  Message message = std::move(queue_.front());
  queue_.pop_front();
  const bool was_full = queued_bytes_ >= most_unread_bytes;
  queued_bytes_ -= weight_of(message);
  if (was_full) changed_.notify_all();
  return message;
}

// Rank 0's period stays at zero, so it drops nothing.
void Mailbox::drop_stale() {
  const auto is_stale = [&](const Message& message) {
    return message.period < period_ + (message.kind == announcement ? 1 : 0);
  };
  while (!queue_.empty() && is_stale(queue_.front())) pop();
}

void Mailbox::wait_for(const std::function<bool()>& condition, const std::string& timeout_message) {
  const auto poll = [&] {
    Lock lock(mutex_);
    if (condition()) return Poll::done;
    if (!loss_) return Poll::idle;
    lock.unlock();
    throw PeerError(cat(timeout_message, ": ", *loss_, members_.wait_policy.explanation()));
  };
  const auto sleep = [&](Clock::duration /*idle*/, Clock::duration limit) {
    Lock lock(mutex_);
    changed_.wait_for(lock, limit, [&] { return condition() || loss_; });
  };
  fault_.check();
  wait({poll, [&] { return timeout_message; }, sleep}, members_.wait_policy, fault_);
}

void Mailbox::relay() {
  pthread_setname_np(pthread_self(), "brigade-buffers");
  try {
    for (Message message; fetch(message); message = {}) {
      pass_on(message);
      if (members_.rank != 0) {
        push(message);
        continue;
      }
      const Lock lock(mutex_);
      pop();
      changed_.notify_all();
    }
  } catch (const std::exception& error) {
    const Lock lock(mutex_);
    loss_ = error.what();
    changed_.notify_all();
  }
}

// False if the mailbox is closing.
bool Mailbox::fetch(Message& message) {
  {
    Lock lock(mutex_);
    changed_.wait(lock, [&] {
      return closing_ || (members_.rank == 0 ? !queue_.empty() : queued_bytes_ < most_unread_bytes);
    });
    if (closing_) return false;
    if (members_.rank == 0) {
      message = queue_.front();
      return true;
    }
  }
  const int parent = parent_of(members_.rank);
  const auto receive_into = [&](const at::Tensor& tensor) {
    try {
      std::vector tensors{tensor};
      return finish(gloo_->recv(tensors, parent, 0));
    } catch (const std::runtime_error&) {
      throw PeerError(cat(members_.describe(parent), " has died, exited or dropped its wrapper."));
    }
  };
  const at::Tensor header = blank_header();
  if (!receive_into(header)) return false;
  const auto* fields = header.const_data_ptr<std::int64_t>();
  message = {fields[0], fields[1]};
  return fields[2] == 0 || receive_into(message.body = at::empty({fields[2]}, at::kByte));
}

void Mailbox::pass_on(const Message& message) {
  if (children_.empty()) return;
  const at::Tensor header = blank_header();
  const std::array fields{message.period, message.kind,
                          message.body.defined() ? message.body.numel() : 0};
  std::ranges::copy(fields, header.mutable_data_ptr<std::int64_t>());
  std::erase_if(children_, [&](int child) {
    try {
      for (const at::Tensor& part : {header, message.body}) {
        std::vector tensors{part};
        if (part.defined() && !finish(gloo_->send(tensors, child, 0))) return true;
      }
      return false;
    } catch (const std::runtime_error&) {
      return true;  // if that rank is needed, the next round will say so
    }
  });
}

// False if the mailbox is closing.
bool Mailbox::finish(const c10::intrusive_ptr<c10d::Work>& work) {
  {
    const Lock lock(mutex_);
    if (closing_) return false;
    awaited_ = work;
  }
  // The thread may be idle for as long as the script likes. Whoever needs it has a deadline.
  return work->wait(gloo_timeout);
}

}  // namespace brigade::ddp
