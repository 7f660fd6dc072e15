// torch's key-value store, as brigade uses it.
//
// Any thread may use the results. A store that has lost its server throws a PeerError.
#pragma once

#include <brigade/communicator.h>

#include <memory>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "core/membership.h"

namespace brigade {

using TorchStore = c10::intrusive_ptr<c10d::Store>;

// A part of `store` that nobody has used. Collective: see agree_on_token.
TorchStore fresh_store(const TorchStore& store, Membership& members);

// For the members' set-up. A call that hangs ends as any other wait of theirs does.
std::shared_ptr<Store> adapt_store(TorchStore store, Membership members);
// The user's own calls may hold the store's connection for as long as they wait. This opens another
// at its first use.
std::shared_ptr<Store> own_connection(TorchStore store);

}  // namespace brigade
