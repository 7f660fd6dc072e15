#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "transport/group.h"
#include "transport/transport.h"

namespace brigade {

// One reducer's conversation with its peers, apart from every other: a transport for each device.
// This is where transports are chosen.
class Channel {
 public:
  // Collective.
  explicit Channel(std::shared_ptr<Group> group);

  const Membership& members() const { return group_->members; }
  Transport& host() { return *host_; }
  // Collective the first time that a device is asked for.
  Transport& transport(DeviceId device);

  // The calls below are collective, and wait.

  // The text that `root` has.
  std::string broadcast(std::string text, int root);
  // Every rank's text, in rank order.
  std::vector<std::string> all_gather(const std::string& mine);
  // Whether all ranks hold the same text. It moves a few bytes only.
  bool all_equal(const std::string& text);
  // Waits for the bitwise OR of all ranks' values.
  template <class Value>
  void allreduce_or(std::span<Value> values) {
    await(
        host_->allreduce_or({reinterpret_cast<std::uint8_t*>(values.data()), values.size_bytes()}));
  }

  // Has `consumer` wait for an operation's event. If that fails, the operation is over too.
  void await(const EventPtr& event, Stream consumer = nullptr);

  // Whether any transport is a GPU's.
  bool has_gpus() const { return !gpus_.empty(); }
  // A GPU's headers are checked afterwards. stamp() sums up those since its last call, in bytes
  // that join an agreement; verify() takes their OR, and throws a MismatchError if the ranks
  // differed.
  static constexpr std::size_t stamp_bytes = 16;
  void stamp(std::span<std::uint8_t, stamp_bytes> bytes);
  void verify(std::span<const std::uint8_t, stamp_bytes> agreed);

  // Any thread may call this.
  void abort(const std::exception_ptr& error);

 private:
  std::shared_ptr<Group> group_;
  std::unique_ptr<Transport> host_;
  std::mutex gpus_mutex_;  // keeps abort() apart from an addition
  std::vector<std::unique_ptr<Transport>> gpus_;
  std::vector<Header> stamped_;
};

}  // namespace brigade
