#include "transport/group.h"

#include <brigade/error.h>

#include <numeric>
#include <utility>

namespace brigade {

Group::Group(std::string name, int rank, std::vector<int> global_ranks, Timeout timeout)
    : environment(Environment::read()), members{std::move(name), rank, std::move(global_ranks)} {
  if (rank < 0 || rank >= members.size()) {
    throw UsageError(cat("rank ", rank, " is not in a group of ", members.size(), " ranks."));
  }
  members.patience.timeout = timeout.value_or(environment.timeout);
  if (members.patience.timeout.count() <= 0) {
    throw UsageError(
        cat("the timeout must be positive, but it is ", members.patience.timeout.count(), " ms."));
  }
  members.log = Log(environment, members.global_ranks[rank]);
}

std::vector<int> first_ranks(int size) {
  std::vector<int> ranks(std::max(size, 0));
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

}  // namespace brigade
