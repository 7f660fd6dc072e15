#include "torch/ddp/heap.h"

#include <malloc.h>

#include <algorithm>
#include <climits>
#include <cstdlib>
#include <mutex>

#include "core/environment.h"

namespace brigade::ddp {

void keep_freed_memory([[maybe_unused]] std::size_t bytes) {
#ifdef __GLIBC__
  for (const char* name : {"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_TOP_PAD_",
                           "MALLOC_MMAP_MAX_"}) {
    if (environment_variable(name)) return;
  }
  if (environment_variable("GLIBC_TUNABLES").value_or("").find("glibc.malloc") !=
      std::string::npos) {
    return;
  }
  static std::mutex mutex;
  static std::size_t kept = 0;  // for the largest model so far
  const std::lock_guard lock(mutex);
  if (bytes <= kept) return;
  kept = bytes;
  // Left alone, glibc keeps twice the largest mapped block that has been freed, up to this size.
  constexpr std::size_t largest_block = 32 << 20;
  if (bytes < 2 * (largest_block - (1 << 20))) {
    void* volatile block = std::malloc(bytes / 2);
    std::free(block);
    return;
  }
  mallopt(M_TRIM_THRESHOLD, static_cast<int>(std::min<std::size_t>(bytes, INT_MAX)));
  // That also stops this threshold from rising by itself, so it is set to where it would end.
  mallopt(M_MMAP_THRESHOLD, largest_block);
#endif
}

}  // namespace brigade::ddp
