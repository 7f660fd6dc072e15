// Messages from rank 0 that the other ranks read when they like, or never, and questions that rank
// 0 answers whatever its script is doing.
//
// A collective cannot carry those: it would hold rank 0 until every script had come to read. So
// each rank has a thread that sleeps in one of Gloo's receives, keeps what comes, and passes it on
// down a tree. A message then depends on no rank's script but the sender's. Rank 0 has a second
// thread, which listens for questions. An answer goes down the tree too, so it comes after every
// message that rank 0 sent before it.
#pragma once

#include <compare>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <thread>
#include <tuple>

#include "torch/gloo.h"

namespace brigade::ddp {

// A wrapper and its copies share a mailbox. One rank may make a copy alone, or run one alone, and
// the ranks never meet to name a copy. So the copies of one period (see ForwardId) are numbered in
// two ways: in the order of their making, and in that of their first forwards.
struct WrapperId {
  std::int64_t made = -1;     // the period; -1 for the original
  std::int64_t siblings = 0;  // how many copies its rank has made in that period
  std::int64_t by_birth = 0;
  std::int64_t by_first_forward = 0;  // 0 until it has run one

  bool is_original() const { return made < 0; }
  // Whether another rank's id means the same wrapper.
  bool matches(const WrapperId& other) const {
    return made == other.made &&
           (siblings == other.siblings ? by_birth == other.by_birth
                                       : by_first_forward == other.by_first_forward);
  }
  auto operator<=>(const WrapperId&) const = default;
};

// One forward of a wrapper.
struct ForwardId {
  WrapperId wrapper{};
  std::int64_t period = 0;    // a round's opening and its end each start one
  std::int64_t training = 0;  // training forwards in the period, up to and with this forward
  std::int64_t other = 0;     // other forwards since the last training forward, this one too

  auto number() const { return std::tuple(period, training, other); }
  auto operator<=>(const ForwardId&) const = default;
};

struct Message {
  struct Header {
    std::int64_t kind = 0;  // the mailbox does not read it
    ForwardId forward{};
    std::int64_t asker = 0;  // the rank that asks, or is answered; 0 in a message for all
    std::int64_t size = 0;   // of the body
  };
  Header header;
  std::shared_ptr<const std::string> body;
};

// Any thread may call it. A rank that has closed its mailbox is skipped in silence.
class Mailbox {
 public:
  // Gives the body of the answer. It runs on rank 0's listening thread.
  using Answer = std::function<std::string(const Message::Header& question)>;

  // Collective.
  Mailbox(const TorchStore& store, const Membership& members, Answer answer);
  ~Mailbox();

  // Whether the caller is some mailbox's listening thread, which must not destroy that mailbox.
  static bool is_listening_thread();

  std::int64_t period() const { return period_; }
  // Drops the unread messages of the period that ends.
  void start_period();

  // On rank 0. Returns when the message has left. It waits for a peer's script only if that peer
  // has `most_unread_bytes` of unread messages.
  void send(const Message::Header& header, std::string body, std::optional<WaitLimit> limit = {});

  // The calls below are for the other ranks. They return nothing once rank 0 is gone.

  // The wrapper's first message for that forward or a later one, if one comes within `limit`.
  // Earlier ones are dropped.
  std::optional<Message> find(const ForwardId& forward, Clock::duration limit = {});
  // Drops a message that has been read, by its own id.
  void drop(const ForwardId& forward);
  // The answer has rank 0's period. A rank 0 that is frozen is a TimeoutError.
  std::optional<Message> ask(Message::Header question);
  // Why no more messages will come.
  std::optional<std::string> loss();

  static constexpr std::size_t most_unread_bytes = std::size_t{1} << 30;

 private:
  using Lock = std::unique_lock<std::mutex>;
  using Work = c10::intrusive_ptr<c10d::Work>;
  struct Unread {
    Message message;
    std::size_t bytes = 0;  // none if it shares its body with the message before
  };
  using Inbox = std::map<ForwardId, Unread>;

  void close();
  void post(Message::Header header, std::string body);
  void keep(Message message);
  Inbox::iterator erase(Inbox::iterator unread);
  void wait_for(const std::function<bool()>& condition, const std::string& timeout_message,
                const WaitPolicy& wait_policy);
  // Only the mailbox's two threads call the following.
  void relay();
  void listen();
  bool fetch(Message& message);
  void pass_on(const Message& message);
  bool finish(const Work& work, Work& awaited);

  const Membership members_;
  const Gloo gloo_;
  const Answer answer_;
  std::vector<int> children_;
  Fault fault_;
  std::mutex asking_;  // a rank has one question under way at a time

  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<std::int64_t> period_{0};
  std::deque<Message> unsent_;
  Inbox inbox_;
  std::size_t unread_bytes_ = 0;
  std::optional<Message> reply_;
  std::optional<std::string> loss_;
  bool closing_ = false;
  Work relay_work_;  // the Gloo call that each thread waits for
  Work listener_work_;
  std::thread relay_;
  std::thread listener_;
};

}  // namespace brigade::ddp
