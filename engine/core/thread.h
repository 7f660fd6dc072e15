// How the engine starts threads. A refusal by the system becomes an Error that names the cure.
#pragma once

#include <brigade/error.h>

#include <chrono>
#include <functional>
#include <future>
#include <string>
#include <system_error>
#include <thread>
#include <utility>

#include "core/text.h"

namespace brigade {

// The error for a thread that the system refused. `purpose` follows "a thread for".
inline Error thread_refused(const char* purpose, const std::string& cause) {
  return Error(cat("cannot start a thread for ", purpose, " (", cause,
                   "). The process is out of threads or of memory for their stacks: see `ulimit "
                   "-u`, `ulimit -v` and the container's limit on processes."));
}

// Every thread of the engine starts here.
template <class Thread = std::thread, class Body>
Thread start_thread(const char* purpose, Body body) {
  try {
    return Thread(std::move(body));
  } catch (const std::system_error& error) {
    throw thread_refused(purpose, error.what());
  }
}

// Gives a variable a value until the end of the scope. It is meant for thread-local ones.
template <class Value>
class Scoped {
 public:
  Scoped(Value& variable, std::type_identity_t<Value> value)
      : variable_(variable), outer_(std::exchange(variable, value)) {}
  Scoped(const Scoped&) = delete;
  ~Scoped() { variable_ = outer_; }

 private:
  Value& variable_;
  Value outer_;
};

// Runs a call that may never return, such as one to a frozen store or a hung file system, on a
// thread of its own. If the result is not ready on return, the call goes on, so `call` must own all
// that it uses.
template <class Result>
std::future<Result> run_with_timeout(std::function<Result()> call,
                                     std::chrono::milliseconds limit) {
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

// run_with_timeout() for a destructor, which may not throw. Returns whether the call has finished.
// If no thread can be started, the calling thread makes the call.
inline bool finish_within(std::chrono::milliseconds limit, const std::function<void()>& call) {
  try {
    return is_ready(run_with_timeout<void>(call, limit));
  } catch (const Error&) {
    call();
    return true;
  }
}

}  // namespace brigade
