#include "transport/header.h"

#include <brigade/error.h>

#include <cstring>

namespace brigade {

Header::Header(OpKind operation, std::uint64_t count, std::string_view detail)
    : count(count), operation(operation) {
  detail.copy(this->detail.data(), this->detail.size());
}

Header broadcast_header(const Membership& members, std::size_t bytes, int root,
                        std::string_view note) {
  return {OpKind::broadcast, bytes, cat("bytes from ", members.global_ranks.at(root), note)};
}

trace::Call call_of(const Header& header) {
  static constexpr std::array names{"bucket allreduce", "agreement",      "allreduce",
                                    "broadcast",        "allgather",      "reduce-scatter",
                                    "barrier",          "gather",         "scatter",
                                    "all-to-all",       "optimizer step", "optimizer update"};
  const auto kind = static_cast<std::size_t>(header.operation);
  return {kind < names.size() ? names[kind] : "unknown operation",
          header.count,
          {header.detail.data(), strnlen(header.detail.data(), header.detail.size())},
          header.bucket};
}

std::string describe(const Header& header) {
  const trace::Call call = call_of(header);
  return trace::describe_call(call.operation, header.sequence, call.count, call.detail);
}

void check_headers(const Membership& members, const Header& mine, int peer, const Header& theirs) {
  if (mine == theirs) return;
  throw MismatchError(cat(
      "the ranks of group \"", members.name, "\" are out of step: ", members.describe(members.rank),
      " is in ", describe(mine), ", but ", members.describe(peer), " is in ", describe(theirs),
      mine.bucket == theirs.bucket || mine.operation != theirs.operation ? ""
                                                                         : " of another bucket",
      mine.channel == theirs.channel ? "" : " of another channel",
      ". Every rank must make the same calls in the same order."));
}

std::string describe_timeout(const Membership& members, const Header& header,
                             std::span<const int> missing) {
  return members.describe_stall(describe(header),
                                missing.empty() ? "not every rank did its part"
                                                : members.describe(missing) + " did not arrive");
}

}  // namespace brigade
