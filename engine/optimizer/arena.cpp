#include "optimizer/arena.h"

#include <cstring>
#include <utility>

namespace brigade::optimizer {

Arena::Arena(Membership members, Views views)
    : members_(std::move(members)), views_(std::move(views)) {
  members_.watch = nullptr;  // a state may outlive its group
}

void Arena::write(ByteRange range, const void* values) {
  std::memcpy(own() + range.offset, values, range.size);
}

void Arena::fetch(int rank, ByteRange range, void* values) {
  std::memcpy(values, block(rank) + range.offset, range.size);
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
