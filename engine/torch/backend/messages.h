// The waits and the trace of sends and receives. Each direction between two ranks has an op log,
// and so a sequence, of its own.
//
// Any thread may start a message, and one at a time may wait for it. A wait that fails throws, and
// is recorded in the trace.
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
  // One send or receive.
  class Message {
   public:
    Message(std::shared_ptr<Messages> owner, const Operation& operation);
    Message(const Message&) = delete;
    Message& operator=(const Message&) = delete;
    ~Message();

    // Both are for Gloo's messages. `launch` hands it to Gloo.
    WorkPtr start(const std::function<WorkPtr()>& launch);
    // Without a `timeout`, the operation's counts. A timeout or Ctrl-C closes the connections.
    void wait(const WorkPtr& work, std::chrono::milliseconds timeout);

   private:
    void complete(const c10d::Work& work);
    void fail(const std::exception_ptr& error);

    std::shared_ptr<Messages> owner_;
    std::string detail_;
    trace::Call call_;
    std::chrono::milliseconds timeout_;
    int peer_;
    bool from_anyone_;
    trace::OpLog& op_log_;
    trace::Ticket ticket_;
    bool ended_ = false;
  };

  Messages(Membership members, std::string carrier, std::shared_ptr<const Gloo> gloo = {})
      : members_(std::move(members)), carrier_(std::move(carrier)), gloo_(std::move(gloo)) {}

 private:
  trace::OpLog& op_log(int sender, int receiver);

  const Membership members_;
  const std::string carrier_;
  const std::shared_ptr<const Gloo> gloo_;
  std::mutex mutex_;
  std::map<std::pair<int, int>, trace::OpLog> op_logs_;
};

}  // namespace brigade::backend
