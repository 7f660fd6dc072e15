// cuBLAS and NVIDIA's other libraries of kernels, which only rehearsals call: see operators.cpp.
// CMakeLists.txt lists the functions that torch links in libraries.inc.
#include <cstring>

#include "simulation/machine.h"
#include "simulation/report.h"

namespace {

using namespace brigade::simulation;

// cuBLAS only fills results that torch has allocated, so a rehearsal can do without it.
int compute(const char* name) {
  if (this_thread().rehearsing) return 0;
  report("compiled device code", words(name, " cannot be simulated"));
  return 15;  // CUBLAS_STATUS_NOT_SUPPORTED
}

int refuse() {
  if (this_thread().rehearsing) throw CannotRehearse{};
  return 1;
}

}  // namespace

extern "C" {
int cublasCreate_v2(void** handle) {
  static char any;
  *handle = &any;
  return 0;
}
int cublasGetMathMode(void* /*handle*/, int* mode) { return *mode = 0; }
int cublasGetPointerMode_v2(void* /*handle*/, int* mode) { return *mode = 0; }
std::size_t cublasLtGetVersion() { return 130101; }
int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int,
                                   void* result, int* count) {
  std::memset(result, 0, 96);  // a cublasLtMatmulHeuristicResult_t
  *count = 1;
  return 0;
}

#define SETS_UP(name) \
  int name() { return 0; }
#define COMPUTES(name) \
  int name() { return compute(#name); }
#define ABSENT(name) \
  int name() { return refuse(); }
#include "libraries.inc"
}
