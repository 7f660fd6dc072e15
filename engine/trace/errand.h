#pragma once

#include <chrono>
#include <functional>
#include <future>
#include <thread>
#include <utility>

#include "core/thread.h"

namespace brigade::trace {

// Runs a call that may never return, such as one to a frozen store or a hung file system, on a
// thread of its own. If the result is not ready on return the call goes on, so it must own all
// that it uses.
template <class Result>
std::future<Result> run_errand(std::function<Result()> call, std::chrono::milliseconds limit) {
  std::packaged_task<Result()> task(std::move(call));
  auto result = task.get_future();
  auto thread = start_thread("a call that may block", std::move(task));
  if (result.wait_for(limit) == std::future_status::ready) {
    thread.join();
  } else {
    thread.detach();
  }
  return result;
}

template <class Result>
bool is_ready(const std::future<Result>& result) {
  return result.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

}  // namespace brigade::trace
