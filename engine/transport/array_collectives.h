// A Communicator's collectives, on a channel of their own that the first of them opens.
//
// Each begins with a barrier of the hosts, whose header describes the call. So a rank that is
// missing or out of step is named before any data moves, and before a GPU is given work that would
// wait for ever. Sums of floating-point values then go the way of gradients, through a bucket.
//
// It is for one thread at a time, and refuses a second. A UsageError leaves it as it was. After a
// failure of the channel, every call throws that error.
#pragma once

#include <brigade/buffer.h>
#include <unistd.h>

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "transport/channel.h"

namespace brigade {

class ArrayCollectives : public std::enable_shared_from_this<ArrayCollectives> {
 public:
  // The group must outlive it.
  explicit ArrayCollectives(Group& group) : group_(group) {}

  void broadcast(const Buffer& data, int root, Stream stream);
  void allreduce(const Buffer& data, Reduce reduce, Stream stream);
  void allgather(const Buffer& mine, const Buffer& all, Stream stream);
  void barrier();

  // Lives while a reducer of the group may have launched more buckets on one rank's GPU than on
  // another's. A collective would come between different ones there, and NCCL would deadlock.
  class GpusBusy {
   public:
    explicit GpusBusy(ArrayCollectives& owner) : count_(owner.gpu_rounds_) { ++count_; }
    GpusBusy(const GpusBusy&) = delete;
    GpusBusy& operator=(const GpusBusy&) = delete;
    ~GpusBusy() { --count_; }

   private:
    std::atomic<int>& count_;
  };

 private:
  struct Call {
    OpKind kind;
    std::string detail;  // beside the count, all that the ranks must agree on
    const Buffer& input;
    const Buffer& output;
    Stream stream;
  };

  std::unique_lock<std::mutex> enter();
  void run(const Call& call, const std::function<void(Transport&)>& move);
  void check_gpu(const Call& call, const Header& header);
  void meet(const Header& header);
  void sum(Transport& transport, const Buffer& data, int divisor, Stream stream);
  void close_at_exit();

  Group& group_;
  const pid_t process_ = getpid();
  std::mutex mutex_;
  std::atomic<int> gpu_rounds_{0};
  std::exception_ptr closed_;  // why there is no channel, and will be none
  std::unique_ptr<Channel> channel_;
  std::map<DeviceId, std::unique_ptr<BucketMemory>> buckets_;
  std::optional<DeviceId> gpu_;
  EventPtr gpu_done_;  // the end of the last call on it
};

}  // namespace brigade
