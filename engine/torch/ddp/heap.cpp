#include "torch/ddp/heap.h"

#include <malloc.h>

#include "core/environment.h"

namespace brigade::ddp {

void keep_freed_memory() {
#ifdef __GLIBC__
  for (const char* name : {"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_TOP_PAD_",
                           "MALLOC_MMAP_MAX_"}) {
    if (environment_variable(name)) return;
  }
  if (environment_variable("GLIBC_TUNABLES").value_or("").find("glibc.malloc") !=
      std::string::npos) {
    return;
  }
  mallopt(M_TRIM_THRESHOLD, 1 << 30);
  // That also stops this threshold from rising by itself, so it is set to where it would end.
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
#endif
}

}  // namespace brigade::ddp
