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
//
// It is for one thread at a time, but for abort(). A collective that fails aborts the channel, and
// all later ones throw the same error.
class Channel {
 public:
  // Collective.
  explicit Channel(std::shared_ptr<Group> group);

  const Membership& members() const { return group_->members; }
  Group& group() { return *group_; }
  Transport& host() { return *host_; }
  // Collective the first time that a device is asked for. That call's `largest` is the most bytes
  // that a reduction is likely to have, on all ranks alike.
  Transport& transport(DeviceId device, std::size_t largest = SIZE_MAX);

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
  // For the operations whose headers were not compared as they ran (HeaderCheck::at_close). The
  // first call writes a digest of those since its last, for an allreduce_or. The second takes the
  // result, and throws a MismatchError that shows the first difference if the ranks had any.
  static constexpr std::size_t digest_bytes = 16;
  using Digest = std::span<std::uint8_t, digest_bytes>;
  void write_op_digest(Digest bytes);
  void check_op_digest(Digest combined);

  // Fails all that is pending. Once it returns, the host no longer uses the memory of those calls.
  void abort(const std::exception_ptr& error);
  // Throws the error of the first abort(), if there was one.
  void check() const { fault_.check(); }

 private:
  std::shared_ptr<Group> group_;
  std::unique_ptr<Transport> host_;
  std::mutex gpus_mutex_;  // keeps abort() apart from an addition
  std::vector<std::unique_ptr<Transport>> gpus_;
  std::vector<Header> digested_;
  Fault fault_;
};

}  // namespace brigade
