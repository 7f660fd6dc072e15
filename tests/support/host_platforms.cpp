#include "support/rig.h"

namespace brigade::test {

std::vector<Platform> platforms() {
  return {shm_platform(0), shm_platform(1), staged_platform(), hosts_platform("aabbcabc")};
}

}  // namespace brigade::test
