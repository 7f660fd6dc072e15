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
namespace {

// Left alone, glibc keeps twice the largest mapped block that has been freed, up to this size.
constexpr std::size_t largest_block = 32 << 20;

struct Heap {
  std::mutex mutex;
  int users = 0;
  std::size_t kept = 0;    // for the largest model so far
  std::uintptr_t end = 0;  // when it was last trimmed, or first looked at
};

Heap& heap() {
  static Heap one;
  return one;
}

#ifdef __GLIBC__
void stop_keeping(Heap* state) {
  const std::lock_guard lock(state->mutex);
  if (--state->users > 0 || std::exchange(state->kept, 0) <= 2 * largest_block) return;
  mallopt(M_TRIM_THRESHOLD, 2 * largest_block);
  malloc_trim(0);
}
#endif

}  // namespace

std::shared_ptr<void> keep_freed_memory([[maybe_unused]] std::size_t bytes) {
#ifdef __GLIBC__
  for (const char* name : {"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_TOP_PAD_",
                           "MALLOC_MMAP_MAX_"}) {
    if (environment_variable(name)) return nullptr;
  }
  if (environment_variable("GLIBC_TUNABLES").value_or("").find("glibc.malloc") !=
      std::string::npos) {
    return nullptr;
  }
  const std::lock_guard lock(heap().mutex);
  ++heap().users;
  const std::shared_ptr<void> user(&heap(), stop_keeping);
  if (bytes <= heap().kept) return user;
  heap().kept = bytes;
  if (bytes < 2 * (largest_block - (1 << 20))) {
    void* volatile block = std::malloc(bytes / 2);
    std::free(block);
    return user;
  }
  mallopt(M_TRIM_THRESHOLD, static_cast<int>(std::min<std::size_t>(bytes, INT_MAX)));
  // That also stops this threshold from rising by itself, so it is set to where it would end.
  mallopt(M_MMAP_THRESHOLD, largest_block);
  return user;
#else
  return nullptr;
#endif
}

void trim_grown_heap() {
#ifdef __GLIBC__
  auto& [mutex, users, kept, end] = heap();
  const std::lock_guard lock(mutex);
  const auto now = reinterpret_cast<std::uintptr_t>(sbrk(0));
  if (end == 0) end = now;
  if (kept == 0 || now < end + std::max(kept, largest_block)) return;
  end = now;
  malloc_trim(0);
#endif
}

}  // namespace brigade::ddp
