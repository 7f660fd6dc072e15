#include "bucket/leases.h"

#include <sys/mman.h>
#include <unistd.h>

#include <utility>

namespace brigade {

Leases::Leases(std::shared_ptr<std::byte> block, std::size_t bytes, DeviceId device)
    : block_(std::move(block)), bytes_(bytes), device_(device) {}

struct Leases::Holder {
  ~Holder() { leases->end(entry); }
  std::shared_ptr<Leases> leases;
  Ranges::const_iterator entry;
};

Lease Leases::lease(ByteRange range) {
  std::unique_lock lock(mutex_);
  const auto entry = leased_.emplace(range.offset, range.size);
  lock.unlock();
  return std::shared_ptr<Holder>(new Holder{shared_from_this(), entry});
}

std::vector<ByteRange> Leases::ranges() {
  const std::lock_guard lock(mutex_);
  std::vector<ByteRange> ranges;
  for (const auto& [offset, size] : leased_) ranges.push_back({offset, size});
  return ranges;
}

void Leases::add_reader(const Lease& lease, Stream stream) {
  Leases& leases = *static_cast<Holder*>(lease.get())->leases;
  const std::lock_guard lock(leases.mutex_);
  leases.readers_.insert(stream);
}

std::set<Stream> Leases::take_readers() {
  const std::lock_guard lock(mutex_);
  return std::exchange(readers_, {});
}

void Leases::retire() {
  if (device_.kind != DeviceId::Kind::host) return;
  const std::lock_guard lock(mutex_);
  frees_pages_ = true;
  madvise(block_.get(), bytes_, MADV_NOHUGEPAGE);  // or the kernel would fill the gaps again
  for (auto next = leased_.begin(); next != leased_.end(); ++next) free_gap_before(next);
  free_gap_before(leased_.end());
}

void Leases::end(Ranges::const_iterator entry) {
  const std::lock_guard lock(mutex_);
  const auto next = leased_.erase(entry);
  if (frees_pages_) free_gap_before(next);
}

// A host's block starts on a page.
void Leases::free_gap_before(Ranges::const_iterator next) const {
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  const std::size_t used =
      next == leased_.begin() ? 0 : std::prev(next)->first + std::prev(next)->second;
  const std::size_t begin = (used + page - 1) / page * page;
  const std::size_t end = (next == leased_.end() ? bytes_ : next->first) / page * page;
  if (begin >= end) return;
  // The first frees shared pages, and the second private ones.
  for (const int advice : {MADV_REMOVE, MADV_DONTNEED}) {
    madvise(block_.get() + begin, end - begin, advice);
  }
}

}  // namespace brigade
