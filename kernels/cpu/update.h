// An optimizer's update on the host, in the best instruction set that the machine runs.
#pragma once

#include <array>
#include <atomic>

#include "kernels/cpu/moments.h"
#include "kernels/update.h"

namespace brigade::cpu {

// Shows a peer how far this process has come with its updates, so that the peer can finish them if
// this process is killed. The optimizer's state is overwritten block by block, and each block is
// saved here first. Earlier blocks are done, and later blocks are untouched. A Journal lives in
// zeroed shared memory.
//
// The mark is stored with release order after the saved block, and a release fence follows it. So
// a reader that finds the same mark before and after its reads has seen no later block's writes.
class Journal {
 public:
  static constexpr std::size_t kBlock = 64;  // elements
  using Block = std::array<std::array<std::uint8_t, kBlock * sizeof(double)>, 4>;

  void clear() { mark_ = 0; }
  // The next update's elements are numbered from `start`, which is past the last update's.
  void begin(std::uint64_t start) { start_ = start; }
  void save(const Update& job, std::size_t at);
  // save() in two parts, for a caller that copies the block itself.
  Block& spare() { return saved_[side()]; }
  void commit(std::size_t at) {
    mark_.store(2 * (start_ + at + 1) + side(), std::memory_order_release);
    fence(std::memory_order_release);
  }

  // mark() and undo() are for the peer, which passes undo() the mark that it has read.
  std::uint64_t mark() const {
    fence(std::memory_order_acquire);
    return mark_.load(std::memory_order_acquire);
  }
  // Puts back the saved block if it is one of this update's, whose elements are numbered from
  // `start`. Returns how many of the update's elements are done.
  std::size_t undo(std::uint64_t mark, const Update& job, std::uint64_t start) const;

 private:
  std::uint64_t side() const { return ~mark_.load(std::memory_order_relaxed) & 1; }
  // ThreadSanitizer knows no fences.
  static void fence([[maybe_unused]] std::memory_order order) {
#ifndef __SANITIZE_THREAD__
    std::atomic_thread_fence(order);
#endif
  }

  // 0, or twice one more than the number of the block's first element, plus its index in `saved_`.
  alignas(64) std::atomic<std::uint64_t> mark_;
  std::uint64_t start_;
  alignas(64) std::array<Block, 2> saved_;  // the marked block stays whole while the next is saved
};

// For Adam, the same pass merges the statistics of the new moments into `figures`, unless that is
// null. Values smaller in size than `eps` count as zeros there.
void update(const Update& job, MomentStatistics* figures = nullptr, double eps = 0,
            Journal* journal = nullptr);

}  // namespace brigade::cpu
