// The supervision that every transport gives its operations, so that a mismatch or a hang ends in
// an error that names the rank. Each operation is numbered, recorded for the trace, and compared
// with the peers'. The first failure is kept as the transport's `Fault`, and all later waits throw
// it.
#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <string>
#include <vector>

#include "trace/watch.h"
#include "transport/header.h"

namespace brigade {

// An operation that a tracker has numbered and recorded.
struct Op {
  Header header;
  trace::Ticket ticket;
};

// When the ranks find out that they are in different operations.
enum class HeaderCheck : std::uint8_t {
  at_close,  // as the round ends, by Channel. It needs nothing of the transport.
  at_once,   // the transport carries each header to the peers, and calls check_headers()
};

// One thread at a time may call queue() and take_unchecked(). Any thread may call the rest.
class OpTracker {
 public:
  // `carrier` names the transport in the trace. `members` and `fault` must outlive the tracker.
  OpTracker(const Membership& members, const std::string& carrier, HeaderCheck when, Fault& fault)
      : log(members, carrier), members_(members), when_(when), fault_(fault) {}

  Op queue(Header header);
  std::uint64_t queued() const { return next_sequence_; }
  // For operations that are parts of another tracker's, so that errors give that one's numbers.
  void number_next(std::uint64_t sequence) { next_sequence_ = sequence; }
  // With HeaderCheck::at_close: the headers of the operations queued since the last call, which
  // Channel compares with the peers'. last_taken() is the time of the last call.
  std::vector<Header> take_unchecked();
  Clock::time_point last_taken() const { return taken_; }

  // Sets the fault. The first call also tells the peers and writes the trace to a file, so the
  // caller must hold no lock.
  void fail(std::exception_ptr error);
  // For a transport that is being destroyed: fail() reports nothing from now on. Returns the error
  // for the operations that are still pending.
  std::exception_ptr shut_down();
  bool is_shut_down() const { return shut_down_; }

  trace::OpLog log;  // where an operation's start and end are recorded

 private:
  const Membership& members_;
  const HeaderCheck when_;
  Fault& fault_;
  std::uint64_t next_sequence_ = 0;
  std::vector<Header> unchecked_;
  std::atomic<Clock::time_point> taken_{};
  std::atomic<bool> shut_down_{false};
};

}  // namespace brigade
