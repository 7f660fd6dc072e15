#include "optimizer/arena.h"

#include <cstring>
#include <utility>

#include "device/host.h"

namespace brigade::optimizer {

Arena::Arena(Membership members, Views views, std::size_t block_bytes)
    : members_(std::move(members)), bytes_(block_bytes), views_(std::move(views)) {
  members_.watch = nullptr;  // a state may outlive its group
}

void Arena::write(ByteRange range, const void* values) {
  std::memcpy(own() + range.offset, values, range.size);
}

void Arena::fetch(int rank, ByteRange range, void* values) {
  std::memcpy(values, block(rank) + range.offset, range.size);
}

void Arena::detach(const Views& shared) {
  for (int rank = 0; rank < members_.size(); ++rank) {
    auto copy = HostDevice({}).allocate(sizeof(Header) + bytes_);
    std::memcpy(copy.get() + sizeof(Header), shared[rank].get() + sizeof(Header), bytes_);
    views_[rank] = std::move(copy);
    header(rank).begun = updates_ + 1;
  }
}

// The counts are read last, so that they also show an update that began during the copy.
void Arena::read(int rank, ByteRange range, void* values) {
  fetch(rank, range, values);
  if (header(rank).begun == updates_ && header(this->rank()).begun == updates_) return;
  throw Error(
      cat("the optimizer's state on ", members_.describe(rank), " cannot be read: a step ",
          "has changed it that this process has not completed. If that step failed, resume ",
          "from the last checkpoint."));
}

}  // namespace brigade::optimizer
