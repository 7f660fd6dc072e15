#include "core/membership.h"

#include <brigade/error.h>

#include <algorithm>
#include <thread>
#include <utility>

namespace brigade {
namespace {

using namespace std::chrono_literals;

// A process closes its sockets some time before it is seen to have ended.
constexpr Clock::duration time_to_die = 1s;

}  // namespace

std::string Membership::describe_set_up(const std::string& trouble) const {
  return cat(describe(rank), " is opening a channel of group \"", name, "\", but ", trouble);
}

// A member may exit as soon as the meeting is over for it, so it must be found gone twice.
std::function<void()> Membership::watch_for_deaths(std::string opening) const {
  if (!liveness_check) return nullptr;
  const auto period = 250ms + std::min(size(), 100) * 5ms;
  return [liveness_check = liveness_check, opening = std::move(opening), period,
          next = Clock::now() + period, missed = false]() mutable {
    if (Clock::now() < next) return;
    next = Clock::now() + period;
    const std::string gone = liveness_check();
    if (!gone.empty() && std::exchange(missed, true)) throw PeerError(opening + gone);
  };
}

WaitPolicy Membership::meeting_policy() const {
  return wait_policy.checking(watch_for_deaths(describe_set_up("")));
}

void Membership::suspect_death() const {
  if (!liveness_check) return;
  for (WaitingTime waited; waited.elapsed() < time_to_die; std::this_thread::sleep_for(50ms)) {
    const std::string gone = liveness_check();
    if (!gone.empty()) throw PeerError(describe_set_up(gone));
  }
}

}  // namespace brigade
