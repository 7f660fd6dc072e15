#include "trace/dump_request.h"

#include <string_view>

#include "core/system.h"
#include "core/text.h"
#include "trace/status_store.h"

namespace brigade::trace {
namespace {

// A request is this, a token, a space and the folder.
constexpr std::string_view prefix = "dump ";

}  // namespace

std::optional<std::string> request_dumps(int pid, const std::string& folder) {
  const auto stores = HostStatusStore::of_process(pid);
  if (stores.empty()) return std::nullopt;
  const std::string inquiry = cat(prefix, random_token());
  for (const auto& store : stores) store->post(request_cell, cat(inquiry, " ", folder));
  return inquiry;
}

std::optional<DumpRequest> as_dump_request(const std::string& request) {
  if (!request.starts_with(prefix)) return std::nullopt;
  const std::size_t space = request.find(' ', prefix.size());
  return DumpRequest{request.substr(0, space), request.substr(space + 1)};
}

}  // namespace brigade::trace
