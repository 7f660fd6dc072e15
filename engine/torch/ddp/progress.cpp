#include "torch/ddp/progress.h"

#include <algorithm>
#include <array>
#include <utility>

#include "torch/ddp/gpu_calls.h"
#include "trace/watchdog.h"

namespace brigade::ddp {
namespace {

std::vector<trace::OpLogState> op_logs_of(const Membership& members) {
  const auto watchdog = trace::Watchdog::find(members.global_ranks[members.rank]);
  return watchdog ? watchdog->recorder().state().lanes : std::vector<trace::OpLogState>{};
}

std::string encode_counts(const CollectiveCounts& counts) {
  std::vector<std::string> fields;
  for (const auto& [name, count] : counts) fields.insert(fields.end(), {name, cat(count)});
  return join_fields(fields);
}

CollectiveCounts decode_counts(const std::string& text) {
  const auto fields = split_fields(text);
  CollectiveCounts counts;
  for (std::size_t i = 0; i + 1 < fields.size(); i += 2)
    counts[fields[i]] = std::stoull(fields[i + 1]);
  return counts;
}

}  // namespace

Progress::Progress(Membership members)
    : members_(std::move(members)), at_start_(all_collectives()) {}

CollectiveCounts Progress::collectives() const {
  CollectiveCounts counts = all_collectives();
  for (const auto& [group, count] : at_start_) counts[group] -= count;
  return counts;
}

std::string Progress::report(int member) const {
  CollectiveCounts entered;
  for (const trace::OpLogState& log : op_logs_of(members_)) {
    if (!log.head || log.closed || log.failed != 0) continue;
    if (std::ranges::count(trace::ranks_in(log.ranks), members_.global_ranks[member]) == 0)
      continue;
    entered[log.key] = log.pair ? log.head->sequence + 1 : log.queued;
  }
  return join_fields(std::array{encode_counts(entered), encode_counts(collectives())});
}

bool Progress::is_behind(const std::string& report, const std::vector<std::string>& groups) const {
  if (report.empty()) return false;
  const auto parts = split_fields(report);
  CollectiveCounts called;
  for (const trace::OpLogState& log : op_logs_of(members_)) called[log.key] = log.queued;
  for (const auto& [key, count] : decode_counts(parts.at(0))) {
    if (count > called[key]) return true;
  }
  CollectiveCounts theirs = decode_counts(parts.at(1));
  CollectiveCounts own = collectives();
  return std::ranges::any_of(groups, [&](const auto& group) { return theirs[group] > own[group]; });
}

}  // namespace brigade::ddp
