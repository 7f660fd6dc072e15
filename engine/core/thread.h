#pragma once

#include <brigade/error.h>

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

}  // namespace brigade
