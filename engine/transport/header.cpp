#include "transport/header.h"

#include <brigade/error.h>

#include <cstring>

namespace brigade {

Header::Header(Operation operation, std::uint64_t count, std::string_view detail)
    : count(count), operation(operation) {
  detail.copy(this->detail.data(), this->detail.size());
}

std::string describe(const Header& header) {
  constexpr std::array names{"bucket allreduce", "agreement",      "allreduce", "broadcast",
                             "allgather",        "reduce-scatter", "barrier"};
  const auto kind = static_cast<std::size_t>(header.operation);
  auto text = cat(kind < names.size() ? names[kind] : "unknown operation", " #", header.sequence);
  const std::string_view detail(header.detail.data(),
                                strnlen(header.detail.data(), header.detail.size()));
  if (header.operation == Operation::barrier) return text;
  return cat(text, " (", header.count, detail.empty() ? " bytes" : " x ", detail, ")");
}

void check_headers(const Membership& members, const Header& mine, int peer, const Header& theirs) {
  if (mine == theirs) return;
  throw MismatchError(cat("the ranks of group \"", members.name, "\" are out of step: ",
                          members.describe(members.rank), " is in ", describe(mine), ", but ",
                          members.describe(peer), " is in ", describe(theirs),
                          mine.channel == theirs.channel ? "" : " of another channel",
                          ". Every rank must make the same calls in the same order."));
}

std::string describe_lateness(const Membership& members, const Header& header,
                              std::span<const int> missing) {
  return cat(members.describe(members.rank), " is in ", describe(header), " of group \"",
             members.name, "\", but ",
             missing.empty() ? "not every rank did its part"
                             : members.describe(missing) + " did not arrive");
}

}  // namespace brigade
