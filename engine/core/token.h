// The first meeting on a store.
#pragma once

#include <brigade/communicator.h>

#include <memory>
#include <string>
#include <vector>

#include "core/membership.h"

namespace brigade {

// A token that no earlier meeting has had, to put before keys. Collective. A store outlives its
// groups, and under torchrun its ranks too, so it may hold any key that an earlier run wrote.
//
// The members also learn each other's processes, and add those to their liveness check. So a death
// is noticed from here on, before there is a watchdog.
std::string agree_on_token(const std::shared_ptr<Store>& store, Membership& members);
// The members that rank 0 is still waiting for there. The others have the token before it does.
std::vector<int> lacking_token(Store& store, const Membership& members, const std::string& token);

}  // namespace brigade
