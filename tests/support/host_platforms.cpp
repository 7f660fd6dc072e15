#include "support/rig.h"
#include "support/thread_network.h"

namespace brigade::test {

std::vector<Platform> platforms() {
  const auto cancelling = std::make_shared<PostOffice>();
  cancelling->can_cancel = true;
  return {shm_platform(0), shm_platform(1), network_platform(cancelling),
          hosts_platform("aabbcabc")};
}

}  // namespace brigade::test
