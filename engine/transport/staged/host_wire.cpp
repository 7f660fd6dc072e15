// The wire for host tensors: a Network, driven by the thread of the stream.
#include <utility>

#include "transport/blocking_network.h"
#include "transport/staged/transport.h"

namespace brigade {
namespace {

class HostWire final : public Wire {
 public:
  HostWire(const Group& group, HostDevice& device, std::unique_ptr<Network> network)
      : members_(group.members),
        ops_(members_, network->name(), HeaderCheck::at_once, device),
        link_(for_stream(members_), ops_, std::move(network), group.chunk_bytes) {}

  OpTracker& ops() override { return ops_; }

  void begin(Stream stream, const Header& header) override {
    ops_.begin(stream, header);
    ops_.enqueue(stream, [this] {
      const auto all = link_.meet(ops_.running());
      for (int rank = 0; rank < members_.size(); ++rank) {
        check_headers(members_, ops_.running(), rank, all[rank]);
      }
    });
  }

  EventPtr end(Stream stream) override { return ops_.end(stream); }

  std::string name() const override { return link_.network().name(); }
  bool can_sum(DType type) const override { return link_.network().can_sum(type); }

  void sum(Stream stream, void* data, std::size_t count, DType type) override {
    ops_.enqueue(stream, [=, this] { link_.finish(*link_.network().sum(data, count, type)); });
  }

  void all_to_all(Stream stream, const void* send, void* receive, std::size_t bytes) override {
    ops_.enqueue(stream,
                 [=, this] { link_.finish(*link_.network().all_to_all(send, receive, bytes)); });
  }

  void all_gather(Stream stream, void* blocks, std::size_t bytes) override {
    ops_.enqueue(stream, [=, this] { link_.finish(*link_.network().all_gather(blocks, bytes)); });
  }

  void broadcast(Stream stream, void* data, std::size_t bytes, int root) override {
    ops_.enqueue(stream, [=, this] { link_.broadcast(data, bytes, root); });
  }

  void all_gather_any(Stream stream, void* blocks, std::size_t bytes) override {
    ops_.enqueue(stream, [=, this] { link_.all_gather(blocks, bytes); });
  }

  void allreduce_or(Stream stream, std::span<std::uint8_t> flags) override {
    ops_.enqueue(stream, [=, this] { link_.allreduce_or(flags); });
  }

  void abort(std::exception_ptr error) override { ops_.abort(error); }
  void close() override { ops_.abort(ops_.shut_down()); }

 private:
  // Ctrl-C is for the thread that waits for the stream. The stream's own looks for dead ranks.
  Membership for_stream(Membership members) {
    members.wait_policy.interrupt = [this] { ops_.log.check_neighbours(); };
    return members;
  }

  const Membership members_;
  HostOpTracker ops_;
  BlockingNetwork link_;
};

}  // namespace

std::unique_ptr<Transport> make_network_transport(const Group& group,
                                                  std::unique_ptr<Network> network) {
  auto device = std::make_shared<HostDevice>(group.members.wait_policy);
  auto wire = std::make_unique<HostWire>(group, *device, std::move(network));
  return make_staged_transport(group, std::move(device), std::move(wire));
}

}  // namespace brigade
