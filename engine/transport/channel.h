#pragma once

#include <memory>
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
  // Whether all ranks hold the same text. It moves a few bytes only.
  bool all_equal(const std::string& text);
  // Waits for the bitwise OR of all ranks' values.
  template <class Value>
  void agree(std::span<Value> values) {
    await(host_->agree({reinterpret_cast<std::uint8_t*>(values.data()), values.size_bytes()}));
  }

  void abort(const std::exception_ptr& error);

 private:
  void await(const EventPtr& event);

  std::shared_ptr<Group> group_;
  std::unique_ptr<Transport> host_;
};

}  // namespace brigade
