#include <future>
#include <thread>

#include "support/memory_store.h"
#include "support/rig.h"

namespace brigade::test {
namespace {

TEST_CASE("a store may hold the keys of an earlier run") {
  const auto store = std::make_shared<MemoryStore>();
  for (int run = 0; run < 3; ++run) {
    const auto train = [&](int rank) {
      if (rank == run) std::this_thread::sleep_for(std::chrono::milliseconds(50));
      const Communicator communicator(store, rank, 2, std::chrono::seconds(20));
      Reducer reducer(communicator, {{"weight", 1, DType::fp32}});
      auto gradient = static_cast<float>(run + 2 * rank);
      reducer.ready(0, {&gradient, 1, DType::fp32});
      reducer.finish();
      return *static_cast<const float*>(reducer.result(0));
    };
    auto peer = std::async(std::launch::async, train, 1);
    CHECK(train(0) == static_cast<float>(run + 1));
    CHECK(peer.get() == static_cast<float>(run + 1));
  }
}

}  // namespace
}  // namespace brigade::test
