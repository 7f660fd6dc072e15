// The callbacks that the end of one future sets off, run in the order in which they were attached.
//
// torch runs them depth first. One could then be held up by the reservation (queue.h) of an earlier
// one, which would start only when it has returned.
//
// A cascade belongs to the thread that started it. A callback that throws ends it.
#pragma once

#include <cstdint>
#include <functional>
#include <map>

#include "core/thread.h"

namespace brigade::backend {

class Cascade {
 public:
  using Callback = std::function<void()>;

  // Calls `cause`, and then all that becomes due on this thread.
  static void start(const Callback& cause);
  // Returns a function to call when the callback is due. It runs then, or in its turn in a cascade.
  static Callback attach(Callback callback);

  // While the result lives, this thread is in no cascade. For a script's own code, which may wait.
  [[nodiscard]] static Scoped<Cascade*> leave();

 private:
  std::map<std::uint64_t, Callback> due_;  // by the order of attaching
};

}  // namespace brigade::backend
