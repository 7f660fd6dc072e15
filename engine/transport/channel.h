// A channel is one ordered conversation between a group's members, apart from every other. Each
// reducer, torch backend and Communicator has its own, and an optimizer uses its reducer's. A
// channel has a transport for each device, and this is where those are chosen.
//
// It is for one thread at a time, but for abort(). A collective that fails aborts the channel, and
// all later ones throw the same error.
#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "transport/group.h"
#include "transport/shm/node.h"
#include "transport/transport.h"

namespace brigade {

class Channel {
 public:
  // Collective. It logs which transport it has chosen for host tensors, unless it is `quiet`.
  explicit Channel(std::shared_ptr<Group> group, bool quiet = false);
  ~Channel();

  // Those of the channel's generation, whatever the group's are now.
  const Membership& members() const { return members_; }
  Group& group() { return *group_; }
  Transport& host() { return *host_; }
  // Collective the first time that a device is asked for. That call's `largest` is the most bytes
  // that a reduction is likely to have, on all ranks alike.
  Transport& transport(DeviceId device, std::size_t largest = SIZE_MAX);

  // The ranks that share memory with this one. Null if host tensors all go by a network.
  shm::Node* node() { return node_.get(); }
  bool is_on_one_host() const { return node_ && node_->hosts == 1; }
  // A channel between those ranks alone, or null if this rank has no such peer. On one host it is
  // this channel. The first call is collective among those ranks.
  Channel* within_host();

  // The calls below are collective, and wait.

  // For arrays on the host. Without a `timeout`, the group's counts.
  void run(const Header& header, Arrays arrays, Timeout timeout = {});
  // For arrays on any device, after the work that `stream` has now. On a GPU the stream waits for
  // the result, and the calling thread does not.
  void run(const Header& header, Arrays arrays, DeviceId device, Stream stream);

  // The text that `root` has.
  std::string broadcast(std::string text, int root);
  // Every rank's text, in rank order.
  std::vector<std::string> all_gather(const std::string& mine);
  // Whether all ranks hold the same text. It moves a few bytes only.
  bool all_equal(const std::string& text);
  // The bitwise OR of all ranks' values, in place.
  template <class Value>
  void allreduce_or(std::span<Value> values) {
    const std::span bytes(reinterpret_cast<std::uint8_t*>(values.data()), values.size_bytes());
    run({OpKind::allreduce_or, bytes.size()}, Arrays::bitwise_or(bytes));
  }

  // Calls `step`. If that throws, the channel is aborted, so that the peers learn of it.
  template <class Step>
  void guarded(const Step& step) {
    try {
      step();
    } catch (const std::exception&) {
      abort(std::current_exception());
      throw;
    }
  }

  // Whether any transport is a GPU's.
  bool has_gpus() const { return !gpus_.empty(); }
  // For the operations whose headers were not compared as they ran (HeaderCheck::at_close).
  // write_op_digest() hashes the headers since its last call, for an allreduce_or.
  // check_op_digest() takes the result, and throws a MismatchError that shows the first difference.
  static constexpr std::size_t digest_bytes = 16;
  using Digest = std::span<std::uint8_t, digest_bytes>;
  void write_op_digest(Digest bytes);
  void check_op_digest(Digest combined);

  // Fails all that is pending. Once it returns, the host no longer uses the memory of those calls.
  void abort(const std::exception_ptr& error);
  // Throws the error of the first abort(), if there was one.
  void check() const { fault_.check(); }
  std::exception_ptr error() const { return fault_.error(); }

 private:
  Channel(std::unique_ptr<shm::Node> node, const std::shared_ptr<Group>& group);

  const std::shared_ptr<Group> group_;
  const std::shared_ptr<Generation> generation_ = group_->generation;
  const Membership members_ = group_->members;
  const std::unique_ptr<shm::Node> node_;
  const std::unique_ptr<Transport> host_;
  std::mutex mutex_;  // keeps abort() apart from an addition to the next two
  std::vector<std::unique_ptr<Transport>> gpus_;
  std::unique_ptr<Channel> within_host_;
  std::vector<Header> digested_;
  Fault fault_;
};

}  // namespace brigade
