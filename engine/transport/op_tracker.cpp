#include "transport/op_tracker.h"

#include <brigade/error.h>

#include <utility>

#include "core/caller.h"

namespace brigade {

Op OpTracker::queue(Header header) {
  header.sequence = next_sequence_++;
  if (when_ == HeaderCheck::at_close) unchecked_.push_back(header);
  return {header, log.queue(call_of(header))};
}

std::vector<Header> OpTracker::take_unchecked() {
  if (when_ == HeaderCheck::at_close) taken_ = Clock::now();
  return std::exchange(unchecked_, {});
}

void OpTracker::fail(std::exception_ptr error) {
  fault_.set(std::move(error));
  if (!shut_down_) log.fail(fault_.error());
}

std::exception_ptr OpTracker::shut_down() {
  shut_down_ = true;
  return std::make_exception_ptr(
      Error(cat("group \"", members_.name, "\" was closed with an operation unfinished")));
}

void HostOpTracker::begin(Stream stream, const Header& header) {
  ++pending_;
  device.enqueue(stream, [this, stream, op = queue(header)] {
    if (stream != nullptr) callers::take_role(callers::Role::helper);
    running_ = op;
    log.start(op.ticket, Clock::now());
  });
}

// A failure is reported here, because nobody may ever ask for the operation's result.
void HostOpTracker::enqueue(Stream stream, std::function<void()> work) {
  device.enqueue(stream, [this, work = std::move(work)] {
    try {
      work();
    } catch (const std::exception&) {
      device.keep_memory();
      fail(std::current_exception());
    }
  });
}

EventPtr HostOpTracker::end(Stream stream) {
  device.enqueue(stream, [this] {
    log.complete(running_.ticket);
    --pending_;
  });
  return device.record(stream);
}

void HostOpTracker::abort(const std::exception_ptr& error) {
  device.halt(error);
  fail(error);
}

}  // namespace brigade
