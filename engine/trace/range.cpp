#include "trace/range.h"

#ifdef BRIGADE_HAS_CUDA
#include <nvtx3/nvToolsExt.h>
#endif

namespace brigade::trace {

Range::Range(const char* name, Profiler profiler)
    : in_profiler_(profiler != nullptr ? profiler(name) : nullptr) {
#ifdef BRIGADE_HAS_CUDA
  nvtxRangePushA(name);
#endif
}

Range::~Range() {
#ifdef BRIGADE_HAS_CUDA
  nvtxRangePop();
#endif
}

}  // namespace brigade::trace
