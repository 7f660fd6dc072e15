// The memory for optimizer states that were placed in one step: a block on each rank of a host.
//
// A rank writes only its own block, and only in a step that all of them have agreed to take. So
// between two of its steps a rank can read its peers' blocks with no help from their programs. The
// blocks are shared memory, which lasts until the last rank that maps it is gone.
//
// One thread at a time may call it. If a step was left half done, every read throws an Error.
#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <vector>

#include "core/forks.h"
#include "transport/shm/control_block.h"
#include "transport/shm/segment.h"

namespace brigade::optimizer {

class Arena {
 public:
  // The start of each view. It is zeroed memory, and is never constructed.
  struct alignas(64) Header {
    std::atomic<std::uint64_t> begun;  // updates of this block
    // For a block on a GPU, whose view is a copy. `copied` is the update after which the copy was
    // made, and `wanted` the update after which a peer wants one. `owner` says whether the owning
    // rank is still there to make it.
    std::atomic<std::uint64_t> copied;
    std::atomic<std::uint64_t> wanted;
    // After which update a peer may read the block on its GPU, and the address for that.
    std::atomic<std::uint64_t> shown;
    std::array<std::byte, 72> address;
    shm::Presence owner;
    shm::Futex request;  // which the owner's thread sleeps on
  };
  using Views = shm::Views;

  // Each member has a view: a Header, and then its block.
  Arena(Membership members, Views views, std::size_t block_bytes);
  virtual ~Arena() = default;

  int rank() const { return members_.rank; }
  // This rank's block, on its device.
  virtual std::byte* own() const { return block(rank()); }
  // A peer's block is there only if the arena is on the host.
  std::byte* start(int rank) const { return rank == this->rank() ? own() : block(rank); }
  // Whether a forked child may still look at it, and would see the next update.
  virtual bool is_inherited() const { return members_.size() > 1 && forks_ != forks(); }
  // These two wait. `values` is on the host.
  virtual void write(ByteRange range, const void* values);
  void read(int rank, ByteRange range, void* values);

  // Around each step's work on the block, which has been queued on `stream` by the end.
  void begin_update() { header(rank()).begun = updates_ + 1; }
  virtual void end_update(Stream /*stream*/) { ++updates_; }
  // For a process that ends without destroying this: lets the peers read its block afterwards.
  virtual void leave_copy() {}

  // For a rank that finishes an update alone, on the host: replaces the views with private copies
  // of the `shared` ones.
  const Views& views() const { return views_; }
  void detach(const Views& shared);

  std::size_t placed_bytes = 0;  // of the whole states that were placed in it

 protected:
  Header& header(int rank) const { return *reinterpret_cast<Header*>(views_[rank].get()); }
  std::byte* block(int rank) const { return views_[rank].get() + sizeof(Header); }
  virtual void fetch(int rank, ByteRange range, void* values);

  Membership members_;
  const std::size_t bytes_;                // of a block
  std::atomic<std::uint64_t> updates_{0};  // that have ended

 private:
  Views views_;
  const std::uint64_t forks_ = forks();
};

}  // namespace brigade::optimizer
