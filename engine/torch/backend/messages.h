// The trace of sends and receives. Each direction between two ranks has a lane, and so a sequence,
// of its own.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include "torch/backend/operation.h"
#include "trace/watch.h"

namespace brigade::backend {

// Its size and type, as the trace records them. `detail` must outlive the result.
trace::Call call_of(const Operation& operation, std::string& detail);

class Messages : public std::enable_shared_from_this<Messages> {
 public:
  // One send or receive. Gloo tells of its end only to a thread that waits for it.
  class Message {
   public:
    Message(std::shared_ptr<Messages> owner, const Operation& operation);
    Message(const Message&) = delete;
    Message& operator=(const Message&) = delete;
    ~Message();

    void await() { lane_.await(ticket_); }
    // `work` knows the sender of a receive from any rank.
    void complete(const c10d::Work& work);
    // Returns the error with the diagnosis added.
    std::exception_ptr fail(const std::string& place, const std::string& cause);

   private:
    std::shared_ptr<Messages> owner_;
    std::string detail_;
    trace::Call call_;
    bool from_anyone_;
    trace::Lane& lane_;
    trace::Ticket ticket_;
    bool ended_ = false;
  };

  Messages(Membership members, std::string carrier)
      : members_(std::move(members)), carrier_(std::move(carrier)) {}

 private:
  trace::Lane& lane(int sender, int receiver);

  const Membership members_;
  const std::string carrier_;
  std::mutex mutex_;
  std::map<std::pair<int, int>, trace::Lane> lanes_;
};

}  // namespace brigade::backend
