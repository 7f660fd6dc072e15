// Messages from rank 0 that the other ranks read when they like, or never.
//
// A collective cannot carry those: it would hold rank 0 until every script had come to read. So
// each rank has a thread that sleeps in one of Gloo's receives, keeps what comes, and passes it on
// down a tree. A message then depends on no rank's script but the sender's.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <thread>

#include "torch/gloo.h"
#include "trace/watch.h"

namespace brigade::ddp {

struct Message {
  // The ranks go through the same numbered periods, and read a message only in its own.
  std::int64_t period = 0;
  std::int64_t kind = 0;  // the user's, but not negative
  at::Tensor body{};      // bytes on the host, if there are any
};

// For one thread at a time. A rank that has closed its mailbox is skipped in silence.
class Mailbox {
 public:
  // Collective.
  Mailbox(const TorchStore& store, const Membership& members);
  ~Mailbox();

  // On rank 0. Returns when the message has left. That waits for a script only if its rank has
  // `most_unread_bytes` of them.
  void send(Message message);
  // On rank 0. Tells those who wait in an earlier period that nothing more will come. Never waits.
  void announce(std::int64_t period);

  // On the other ranks. Waits for the period's next message, or returns nothing once rank 0 is past
  // it. Throws a PeerError if rank 0 is gone, or a TimeoutError.
  std::optional<Message> receive(std::int64_t period);
  void discard_before(std::int64_t period);

  static constexpr std::size_t most_unread_bytes = std::size_t{1} << 30;

 private:
  using Lock = std::unique_lock<std::mutex>;

  void push(Message message);
  Message pop();
  void drop_stale();
  void wait_for(const std::function<bool()>& condition, const std::string& timeout_message);
  // The thread's own.
  void relay();
  bool fetch(Message& message);
  void pass_on(const Message& message);
  bool finish(const c10::intrusive_ptr<c10d::Work>& work);

  const Membership members_;
  const Gloo gloo_;
  std::vector<int> children_;
  std::optional<trace::OpLog> op_log_;  // shows a rank's wait to the watchdog
  Fault fault_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Message> queue_;  // rank 0's are unsent, and the others' unread
  std::size_t queued_bytes_ = 0;
  std::int64_t period_ = 0;
  c10::intrusive_ptr<c10d::Work> awaited_;  // by the thread
  std::optional<std::string> loss_;         // why the thread has ended
  bool closing_ = false;
  std::thread thread_;
};

}  // namespace brigade::ddp
