// Asks a running job for its dumps, from outside it.
//
// The request takes the place of a status request (diagnosis_group.h) in one host's status store.
// The watchdogs there answer it, and pass it on to the job's store for the other hosts.
#pragma once

#include <optional>
#include <string>

namespace brigade::trace {

// Asks the job that process `pid` belongs to for every rank's dump, in `folder`, which is absolute.
// It does not wait. Returns the `inquiry` that those dumps will have, or nothing if that process is
// no rank that this user can reach.
std::optional<std::string> request_dumps(int pid, const std::string& folder);

struct DumpRequest {
  std::string inquiry;
  std::string folder;
};
// Reads the note in a request cell. Returns nothing if the note is a status request.
std::optional<DumpRequest> as_dump_request(const std::string& request);

}  // namespace brigade::trace
