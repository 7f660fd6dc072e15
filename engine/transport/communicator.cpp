#include <brigade/communicator.h>
#include <brigade/error.h>

#include <utility>

#include "core/process.h"
#include "transport/array_collectives.h"
#include "transport/group.h"

namespace brigade {

Communicator::Communicator(std::shared_ptr<Store> store, int rank, int size, Timeout timeout)
    : Communicator(std::make_shared<Group>("world", rank, first_ranks(size), timeout)) {
  if (!store) throw UsageError("a communicator was given no store.");
  group_->rendezvous = store_rendezvous(std::move(store), group_->members);
  group_->local_rank = rank;
}

Communicator::Communicator(std::shared_ptr<Group> group) : group_(std::move(group)) {
  if (group_->collectives) return;
  group_->collectives = owned_by_this_process(std::make_unique<ArrayCollectives>(*group_));
}

int Communicator::rank() const { return group_->members.rank; }
int Communicator::size() const { return group_->members.size(); }
int Communicator::local_rank() const { return group_->local_rank; }

void Communicator::broadcast(Buffer data, int root, Stream stream) const {
  group_->collectives->broadcast(data, root, stream);
}

void Communicator::allreduce(Buffer data, Reduce reduce, Stream stream) const {
  group_->collectives->allreduce(data, reduce, stream);
}

void Communicator::allgather(Buffer mine, Buffer all, Stream stream) const {
  group_->collectives->allgather(mine, all, stream);
}

void Communicator::barrier() const { group_->collectives->barrier(); }

}  // namespace brigade
