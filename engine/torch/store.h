// torch's key-value store, as brigade uses it.
#pragma once

#include <brigade/communicator.h>

#include <memory>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "core/membership.h"

namespace brigade {

using TorchStore = c10::intrusive_ptr<c10d::Store>;

// A part of `store` that nobody has used. Collective. A store outlives its groups, and under
// torchrun its ranks too, so it may hold any key that an earlier group wrote.
TorchStore fresh_store(const TorchStore& store, const Membership& members);

std::shared_ptr<Store> adapt_store(TorchStore store);

}  // namespace brigade
