#include <cstdlib>
#include <iostream>

#include "device/cuda/device.h"
#include "device/cuda/runtime.h"
#include "support/rig.h"

namespace brigade::test {

// Rank r has GPU r. No thread makes it current, which is for the engine to do.
std::vector<Platform> platforms() {
  int gpus = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&gpus); status != cudaSuccess) {
    std::cout << "skipped: needs a GPU (" << cudaGetErrorString(status) << ")\n" << std::flush;
    std::_Exit(0);
  }
  return {{cat(gpus, " GPUs"),
           [](Group& group) {
             group.environment.threads = 0;
             return std::make_shared<cuda::Gpu>(group.members.rank, group.members.wait_policy);
           },
           gpus}};
}

}  // namespace brigade::test
