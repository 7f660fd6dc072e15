#include "torch/ddp/heap.h"

#include <malloc.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cstdint>
#include <cstdlib>
#include <mutex>
#include <utility>

#include "core/environment.h"

namespace brigade::ddp {

#ifdef __GLIBC__
namespace {

// Left alone, glibc keeps twice the largest mapped block that has been freed, up to this size.
constexpr std::size_t largest_block = 32 << 20;
// In these the heap grows to its working size, and bucket sizes may be timed.
constexpr std::uint64_t warm_up_rounds = 8;

struct Heap {
  std::mutex mutex;
  int wrappers = 0;        // that keep freed memory
  std::size_t kept = 0;    // bytes, for the largest model so far
  std::uintptr_t end = 0;  // of the heap, when it was last trimmed or first looked at
} heap;

bool user_has_tuned_malloc() {
  for (const char* name : {"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_TOP_PAD_",
                           "MALLOC_MMAP_MAX_"}) {
    if (environment_variable(name)) return true;
  }
  const std::string tunables = environment_variable("GLIBC_TUNABLES").value_or("");
  return tunables.find("glibc.malloc") != std::string::npos;
}

}  // namespace

HeapTuning::~HeapTuning() {
  if (!keeps_memory_) return;
  const std::lock_guard lock(heap.mutex);
  if (--heap.wrappers > 0 || std::exchange(heap.kept, 0) <= 2 * largest_block) return;
  mallopt(M_TRIM_THRESHOLD, 2 * largest_block);
  malloc_trim(0);
}

void HeapTuning::on_connect(Replica& replica) {
  if (replica.channel->has_gpus() || user_has_tuned_malloc()) return;
  std::size_t bytes = 0;
  for (const Bucket& bucket : replica.buckets()) bytes += bucket.plan().shape().bytes();
  const std::lock_guard lock(heap.mutex);
  if (!std::exchange(keeps_memory_, true)) ++heap.wrappers;
  if (bytes <= heap.kept) return;
  heap.kept = bytes;
  if (bytes < 2 * (largest_block - (1 << 20))) {
    void* volatile block = std::malloc(bytes / 2);
    return std::free(block);
  }
  mallopt(M_TRIM_THRESHOLD, static_cast<int>(std::min<std::size_t>(bytes, INT_MAX)));
  // That also stops the next threshold from rising by itself, so it is set to where it would end.
  mallopt(M_MMAP_THRESHOLD, largest_block);
}

void HeapTuning::on_step(const Close& close) {
  if (close.replica.rounds_completed <= warm_up_rounds) return;
  const std::lock_guard lock(heap.mutex);
  const auto now = reinterpret_cast<std::uintptr_t>(sbrk(0));
  if (heap.end == 0) heap.end = now;
  if (heap.kept == 0 || now < heap.end + std::max(heap.kept, largest_block)) return;
  heap.end = now;
  malloc_trim(0);
}
#else
HeapTuning::~HeapTuning() = default;
void HeapTuning::on_connect(Replica&) {}
void HeapTuning::on_step(const Close&) {}
#endif

}  // namespace brigade::ddp
