#include "transport/op_tracker.h"

#include <brigade/error.h>

#include <utility>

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

}  // namespace brigade
