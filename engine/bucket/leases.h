// Who still uses which part of a bucket's memory, after its round.
//
// A gradient that was swapped into its slot holds a lease. If the script still has that gradient
// when the next round needs the slot, the bucket moves to new addresses and the lease keeps the
// old. Nothing here fails: if the system will not take pages back, they stay.
#pragma once

#include <memory>
#include <mutex>
#include <set>
#include <utility>
#include <vector>

#include "transport/payload.h"

namespace brigade {

// While one lives, its slot's memory keeps its address, and no round but the holder's own in-place
// reduction changes its values.
using Lease = std::shared_ptr<void>;

// The leases on one block. They keep it alive, and any thread may drop one.
class Leases : public std::enable_shared_from_this<Leases> {
 public:
  Leases(std::shared_ptr<std::byte> block, std::size_t bytes, DeviceId device);

  // The ranges of two leases are equal, or do not overlap.
  Lease lease(ByteRange range);
  std::vector<ByteRange> ranges();
  // Says that a GPU's stream reads the leased memory, and may still do so after the lease ends.
  static void add_reader(const Lease& lease, Stream stream);
  // The streams that add_reader() has named since the last call.
  std::set<Stream> take_readers();
  // Says that only the leases need the block. On the host, the pages that none of them covers go
  // back to the system, now and as each ends. So a lease costs about its own size.
  void retire();

 private:
  using Ranges = std::multiset<std::pair<std::size_t, std::size_t>>;  // offsets and sizes

  struct Holder;

  void end(Ranges::const_iterator entry);
  void free_gap_before(Ranges::const_iterator next) const;

  const std::shared_ptr<std::byte> block_;
  const std::size_t bytes_;
  const DeviceId device_;
  std::mutex mutex_;
  Ranges leased_;
  std::set<Stream> readers_;
  bool frees_pages_ = false;
};

}  // namespace brigade
