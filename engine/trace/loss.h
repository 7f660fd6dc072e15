// The diagnosis for a connection that has closed.
#pragma once

#include <optional>
#include <string>

#include "core/membership.h"

namespace brigade::trace {

// As WaitPolicy::explanation(), but within a second, since it does not wait for ranks that are
// silent. `peer` is the member that closed the connection, if that is known.
std::string explain_loss(const Membership& members, std::optional<int> peer);

}  // namespace brigade::trace
