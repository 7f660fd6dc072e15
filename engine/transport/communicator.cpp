#include <brigade/communicator.h>
#include <brigade/error.h>

#include <utility>

#include "transport/group.h"

namespace brigade {

Communicator::Communicator(std::shared_ptr<Store> store, int rank, int size, Timeout timeout)
    : group_(std::make_shared<Group>("world", rank, first_ranks(size), timeout)) {
  if (!store) throw UsageError("a communicator was given no store.");
  group_->rendezvous = store_rendezvous(std::move(store), group_->members);
}

Communicator::Communicator(std::shared_ptr<Group> group) : group_(std::move(group)) {}

int Communicator::rank() const { return group_->members.rank; }
int Communicator::size() const { return group_->members.size(); }

}  // namespace brigade
