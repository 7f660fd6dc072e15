// Runs ranks as threads, on any device and transport.
#pragma once

#include <brigade/brigade.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "device/device.h"
#include "kernels/oracle.h"
#include "support/catch.h"
#include "transport/group.h"

namespace brigade::test {

using oracle::Values;

struct Platform {
  std::string name;
  // Called on the rank's thread. It prepares the group, and returns the device that the test's own
  // tensors live on.
  std::function<std::shared_ptr<Device>(Group&)> prepare;
  int most_ranks = 8;  // larger jobs are skipped
};

// Each test program defines the platforms that it runs on. They are made anew for every job.
std::vector<Platform> platforms();
Platform shm_platform(int helper_threads = 0);
struct PostOffice;
Platform network_platform(const std::shared_ptr<PostOffice>& post = {});
// The hierarchical transport. Each letter is a rank's host; a job of two takes the first and third.
Platform hosts_platform(const std::string& hosts, const std::shared_ptr<PostOffice>& post = {});

// One rank's thread. Catch2 is not thread-safe, so checks wait until all ranks have ended.
class Rank {
 public:
  Rank(std::shared_ptr<Group> group, std::shared_ptr<Device> device);

  int id() const { return group->members.rank; }
  int size() const { return group->members.size(); }
  Communicator communicator() const { return Communicator(group); }
  Stream stream() const { return stream_.get(); }

  // Tensors named t0, t1, ... on this rank's device.
  std::vector<TensorSpec> specs(const std::vector<std::size_t>& counts,
                                DType type = DType::fp32) const;
  // Written by work on stream(). Its release fills it with NaNs, as an allocator's next user might.
  Gradient gradient(const Values& values, DType type = DType::fp32);
  void write(void* destination, const Values& values, DType type = DType::fp32);
  // Read by work on stream().
  Values read(const void* source, std::size_t count, DType type = DType::fp32);

  void check(std::function<void()> assertions) { checks_.push_back(std::move(assertions)); }
  void expect(bool holds, const std::string& what);
  void expect(Values actual, Values expected);
  template <class Expected>
  void expect_error(const std::function<void()>& call, const std::vector<std::string>& words) {
    std::string message = "(nothing was thrown)";
    try {
      call();
    } catch (const Expected& error) {
      message = error.what();
    }
    for (const auto& word : words) {
      expect(message.find(word) != std::string::npos, cat('"', word, "\" in: ", message));
    }
  }

  std::shared_ptr<Group> group;
  std::shared_ptr<Device> device;
  int releases = 0;

 private:
  friend void run(const Platform&, int, const std::function<void(Rank&)>&, Timeout);

  std::vector<std::function<void()>> checks_;
  std::vector<std::shared_ptr<void>> memory_;
  std::shared_ptr<void> stream_;  // null on the host
};

// Chunks and scratch memory are tiny, so that small tensors cross every boundary.
void run(const Platform& platform, int ranks, const std::function<void(Rank&)>& body,
         Timeout timeout = std::chrono::seconds(60));
// The same on each of platforms().
void run_everywhere(int ranks, const std::function<void(Rank&)>& body,
                    Timeout timeout = std::chrono::seconds(60));

// Small whole numbers, so that sums are exact in any order and every type.
Values integers(std::size_t count, std::size_t seed);

// The exact mean of `part(rank)` over the ranks, rounded as the engine promises.
Values mean_over(int ranks, const std::function<Values(int)>& part, DType type = DType::fp32);

}  // namespace brigade::test
