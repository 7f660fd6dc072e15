#include "torch/ddp/mailbox.h"

#include <ATen/ops/from_blob.h>
#include <ATen/record_function.h>
#include <brigade/error.h>
#include <pthread.h>

#include <utility>

#include "core/thread.h"

namespace brigade::ddp {
namespace {

constexpr int fan_out = 8;
constexpr int message_tag = 0;
constexpr int question_tag = 1;

thread_local bool listens = false;

int parent_of(int rank) { return (rank - 1) / fan_out; }

// Whether the way from rank 0 to `rank` passes through `branch`.
bool leads_to(int branch, int rank) {
  while (rank > branch) rank = parent_of(rank);
  return rank == branch;
}

// The tensor keeps `owner`, and so its memory, for as long as Gloo holds the tensor.
std::vector<at::Tensor> as_tensors(const void* data, std::size_t size,
                                   const std::shared_ptr<const void>& owner) {
  return {at::from_blob(
      const_cast<void*>(data), {static_cast<std::int64_t>(size)}, [owner](void*) {}, at::kByte)};
}

std::vector<at::Tensor> as_tensors(const std::shared_ptr<Message::Header>& header) {
  return as_tensors(header.get(), sizeof *header, header);
}

std::vector<at::Tensor> as_tensors(const std::shared_ptr<const std::string>& body) {
  return as_tensors(body->data(), body->size(), body);
}

}  // namespace

Mailbox::Mailbox(const TorchStore& store, const Membership& members, Answer answer)
    : members_(members), gloo_(store, members), answer_(std::move(answer)) {
  for (int rank = 1; rank < members_.size(); ++rank) {
    if (parent_of(rank) == members_.rank) children_.push_back(rank);
  }
  relay_ = start_thread("the buffers", [this] { relay(); });
  try {
    if (members_.rank == 0) listener_ = start_thread("the buffers", [this] { listen(); });
  } catch (const Error&) {
    close();
    throw;
  }
}

Mailbox::~Mailbox() { close(); }

void Mailbox::close() {
  {
    const Lock lock(mutex_);
    closing_ = true;
    for (const Work& work : {relay_work_, listener_work_}) {
      if (work) work->abort();
    }
  }
  changed_.notify_all();
  if (listener_.joinable()) listener_.join();
  relay_.join();
}

bool Mailbox::is_listening_thread() { return listens; }

void Mailbox::start_period() {
  const Lock lock(mutex_);
  ++period_;
  for (auto next = inbox_.begin(); next != inbox_.end();) {
    next = next->first.period < period_ ? erase(next) : std::next(next);
  }
}

void Mailbox::send(const Message::Header& header, std::string body,
                   std::optional<WaitLimit> limit) {
  post(header, std::move(body));
  wait_for([&] { return unsent_.empty(); },
           cat(members_.describe(0), " has run far more forwards than its peers in group \"",
               members_.name, "\", and they did not take its buffers"),
           members_.wait_policy.within(limit));
}

std::optional<Message> Mailbox::find(const ForwardId& forward, Clock::duration limit) {
  std::optional<Message> found;
  const auto has_come = [&] {
    auto next = inbox_.lower_bound({{forward.wrapper.made}});
    while (!found && next != inbox_.end() && next->first.wrapper.made == forward.wrapper.made) {
      if (!next->first.wrapper.matches(forward.wrapper)) {
        ++next;
      } else if (next->first.number() < forward.number()) {
        next = erase(next);
      } else {
        found = next->second.message;
      }
    }
    return found || loss_;
  };
  Lock lock(mutex_);
  changed_.wait_for(lock, limit, has_come);
  return found;
}

void Mailbox::drop(const ForwardId& forward) {
  const Lock lock(mutex_);
  if (const auto unread = inbox_.find(forward); unread != inbox_.end()) erase(unread);
}

std::optional<Message> Mailbox::ask(Message::Header question) {
  const Lock asking(asking_);
  fault_.check();  // or the answer to an abandoned question might be taken for this one's
  question.asker = members_.rank;
  Work sending;
  try {
    const at::DisableRecordFunctionGuard unprofiled;
    auto tensors = as_tensors(std::make_shared<Message::Header>(question));
    sending = gloo_->send(tensors, 0, question_tag);
  } catch (const std::runtime_error&) {
    // Rank 0 has closed its end, which the relaying thread is about to find too.
  }
  wait_for([&] { return reply_.has_value(); },
           cat(members_.describe(members_.rank), " is in a forward, which takes the buffers of ",
               "group \"", members_.name, "\", but ", members_.describe(0), " did not answer"),
           members_.wait_policy);
  const Lock lock(mutex_);
  return std::exchange(reply_, std::nullopt);
}

std::optional<std::string> Mailbox::loss() {
  const Lock lock(mutex_);
  return loss_;
}

void Mailbox::post(Message::Header header, std::string body) {
  header.size = std::ssize(body);
  {
    const Lock lock(mutex_);
    unsent_.push_back({header, std::make_shared<const std::string>(std::move(body))});
  }
  changed_.notify_all();
}

// A long validation on rank 0 alone may send the same values many times. Those are stored once.
void Mailbox::keep(Message message) {
  const ForwardId forward = message.header.forward;
  const Lock lock(mutex_);
  if (message.header.asker != 0) {
    reply_ = std::move(message);
  } else if (forward.period >= period_ && !inbox_.contains(forward)) {
    std::size_t bytes = message.body->size();
    if (const auto next = inbox_.lower_bound(forward); next != inbox_.begin()) {
      const auto& earlier = std::prev(next)->second.message.body;
      if (*earlier == *message.body) {
        message.body = earlier;
        bytes = 0;
      }
    }
    unread_bytes_ += bytes;
    inbox_.emplace(forward, Unread{std::move(message), bytes});
  }
  changed_.notify_all();
}

Mailbox::Inbox::iterator Mailbox::erase(Inbox::iterator unread) {
  if (unread_bytes_ >= most_unread_bytes) changed_.notify_all();
  unread_bytes_ -= unread->second.bytes;
  return inbox_.erase(unread);
}

// It also returns once rank 0 is gone.
void Mailbox::wait_for(const std::function<bool()>& condition, const std::string& timeout_message,
                       const WaitPolicy& wait_policy) {
  const auto is_over = [&] { return condition() || loss_; };
  const auto poll = [&] {
    const Lock lock(mutex_);
    return is_over() ? Poll::done : Poll::idle;
  };
  const auto sleep = [&](Clock::duration /*idle*/, Clock::duration limit) {
    Lock lock(mutex_);
    changed_.wait_for(lock, limit, is_over);
  };
  fault_.check();
  wait({poll, [&] { return timeout_message; }, sleep}, wait_policy, fault_);
}

void Mailbox::relay() {
  pthread_setname_np(pthread_self(), "brigade-buffers");
  try {
    for (Message message; fetch(message); message = {}) {
      pass_on(message);
      if (members_.rank == 0) {
        const Lock lock(mutex_);
        unsent_.pop_front();
        changed_.notify_all();
      } else if (message.header.asker == 0 || message.header.asker == members_.rank) {
        keep(std::move(message));
      }
    }
  } catch (const std::exception& error) {
    const Lock lock(mutex_);
    loss_ = error.what();
    changed_.notify_all();
  }
}

// A receive fails if a rank goes just as it asks, which each can do only once.
void Mailbox::listen() {
  pthread_setname_np(pthread_self(), "brigade-answers");
  listens = true;
  for (int failures = 0; failures < members_.size();) {
    const auto question = std::make_shared<Message::Header>();
    try {
      auto tensors = as_tensors(question);
      if (!finish(gloo_->recvAnysource(tensors, question_tag), listener_work_)) return;
    } catch (const std::runtime_error&) {
      ++failures;
      continue;
    }
    std::string body;
    try {
      body = answer_(*question);
    } catch (const std::exception& error) {
      members_.log.warning("cannot give ", members_.describe(static_cast<int>(question->asker)),
                           " this rank's buffers: ", error.what());
    }
    question->forward.period = period_;
    post(*question, std::move(body));
  }
}

// False if the mailbox is closing.
bool Mailbox::fetch(Message& message) {
  {
    Lock lock(mutex_);
    changed_.wait(lock, [&] {
      return closing_ ||
             (members_.rank == 0 ? !unsent_.empty() : unread_bytes_ < most_unread_bytes);
    });
    if (closing_) return false;
    if (members_.rank == 0) {
      message = unsent_.front();
      return true;
    }
  }
  const int parent = parent_of(members_.rank);
  const auto receive_into = [&](std::vector<at::Tensor> tensors) {
    try {
      return finish(gloo_->recv(tensors, parent, message_tag), relay_work_);
    } catch (const std::runtime_error&) {
      throw PeerError(cat(members_.describe(parent), " has died, exited or dropped its wrapper."));
    }
  };
  const auto header = std::make_shared<Message::Header>();
  if (!receive_into(as_tensors(header))) return false;
  message = {*header, std::make_shared<std::string>(header->size, '\0')};
  return header->size == 0 || receive_into(as_tensors(message.body));
}

void Mailbox::pass_on(const Message& message) {
  const auto header = std::make_shared<Message::Header>(message.header);
  std::erase_if(children_, [&](int child) {
    if (header->asker != 0 && !leads_to(child, static_cast<int>(header->asker))) return false;
    const auto sends = [&](std::vector<at::Tensor> tensors) {
      return finish(gloo_->send(tensors, child, message_tag), relay_work_);
    };
    try {
      return !sends(as_tensors(header)) || (header->size > 0 && !sends(as_tensors(message.body)));
    } catch (const std::runtime_error&) {
      return true;  // if that rank is needed, the next round will say so
    }
  });
  const Lock lock(mutex_);
  relay_work_.reset();  // which holds the body
}

// False if the mailbox is closing.
bool Mailbox::finish(const Work& work, Work& awaited) {
  {
    const Lock lock(mutex_);
    if (closing_) return false;
    awaited = work;
  }
  // The thread may be idle for as long as the script likes. Whoever needs it has a deadline.
  return work->wait(gloo_timeout);
}

}  // namespace brigade::ddp
