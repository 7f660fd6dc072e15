#include "transport/staged/host_wire.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "device/host.h"
#include "transport/staged/transport.h"

namespace brigade {
namespace {

// The network only ever sees the device's memory, which can be kept if a request is abandoned.
class HostWire final : public Wire {
 public:
  HostWire(const Group& group, std::shared_ptr<HostDevice> device, std::unique_ptr<Network> network)
      : members_(group.members),
        most_gathered_(group.chunk_bytes),
        device_(std::move(device)),
        network_(std::move(network)) {
    // Ctrl-C is for the thread that waits for the stream.
    members_.wait_policy.interrupt = [this] { op_log_.check_neighbours(); };
  }

  std::string name() const override { return network_->name(); }

  // The network itself keeps channels apart.
  void announce(Stream stream, const Header& header) override {
    ticket_ = op_log_.queue(call_of(header));
    device_->enqueue(stream, [this, header, ticket = ticket_] {
      op_log_.start(ticket, Clock::now());
      header_ = header;
      header_.sequence = next_sequence_++;
      const std::byte* all = gather(&header_, sizeof header_, WaitKind::arrival);
      for (int rank = 0; rank < members_.size(); ++rank) {
        Header theirs;
        std::memcpy(&theirs, all + rank * sizeof theirs, sizeof theirs);
        check_headers(members_, header_, rank, theirs);
      }
    });
  }

  EventPtr conclude(Stream stream) override {
    device_->enqueue(stream, [this, ticket = ticket_] { op_log_.complete(ticket); });
    return device_->record(stream);
  }

  bool can_sum(DType type) const override { return network_->can_sum(type); }

  void sum(Stream stream, void* data, std::size_t count, DType type) override {
    device_->enqueue(stream, [=, this] { finish(*network_->sum(data, count, type)); });
  }

  void all_to_all(Stream stream, const void* send, void* receive, std::size_t bytes) override {
    device_->enqueue(stream, [=, this] { finish(*network_->all_to_all(send, receive, bytes)); });
  }

  void all_gather(Stream stream, void* blocks, std::size_t bytes) override {
    device_->enqueue(stream, [=, this] { finish(*network_->all_gather(blocks, bytes)); });
  }

  void broadcast(Stream stream, void* data, std::size_t bytes, int root) override {
    device_->enqueue(stream, [=, this] {
      constexpr std::size_t most = 4 << 20;
      for (std::size_t done = 0; done < bytes; done += most) {
        const std::size_t size = std::min(most, bytes - done);
        std::byte* piece = static_cast<std::byte*>(data) + done;
        std::byte* buffer = stage(size);
        if (members_.rank == root) std::memcpy(buffer, piece, size);
        finish(*network_->broadcast(buffer, size, root));
        if (members_.rank != root) std::memcpy(piece, buffer, size);
      }
    });
  }

  void bitwise_or(Stream stream, std::span<std::uint8_t> flags) override {
    device_->enqueue(stream, [=, this] {
      brigade::bitwise_or(
          *network_, members_, flags, most_gathered_,
          [this](std::size_t bytes) { return stage(bytes); },
          [this](Request& request) { finish(request); });
    });
  }

  void abort(std::exception_ptr error) override {
    device_->halt(std::move(error));
    op_log_.fail(device_->fault().error());
  }

  void close(std::exception_ptr error) override {
    closing_ = true;
    device_->halt(std::move(error));
  }

 private:
  std::byte* stage(std::size_t bytes) {
    if (!stage_ || bytes > stage_bytes_) {
      stage_ = device_->allocate(bytes);
      stage_bytes_ = bytes;
    }
    return stage_.get();
  }

  const std::byte* gather(const void* mine, std::size_t bytes, WaitKind kind) {
    std::byte* all = stage(bytes * members_.size());
    if (bytes > 0) std::memcpy(all + bytes * members_.rank, mine, bytes);
    finish(*network_->all_gather(all, bytes), kind);
    return all;
  }

  void finish(Request& request, WaitKind kind = WaitKind::transfer) {
    const auto timeout_message = [&](std::span<const int> missing) {
      return describe_timeout(members_, header_, missing);
    };
    try {
      wait_for(request, kind, timeout_message, members_.wait_policy, device_->fault());
    } catch (const std::exception&) {
      device_->keep_memory();
      // A wait that timed out or lost a peer must be told of, even if nobody asks for its result.
      if (!closing_) op_log_.fail(std::current_exception());
      throw;
    }
  }

  Membership members_;
  std::size_t most_gathered_;
  std::shared_ptr<HostDevice> device_;
  std::unique_ptr<Network> network_;
  trace::OpLog op_log_{members_, network_->name()};
  trace::Ticket ticket_;  // the caller's latest
  std::atomic<bool> closing_{false};
  // The rest belongs to the stream's thread.
  Header header_;
  std::uint64_t next_sequence_ = 0;
  std::shared_ptr<std::byte> stage_;
  std::size_t stage_bytes_ = 0;
};

}  // namespace

std::unique_ptr<Transport> make_network_transport(const Group& group,
                                                  std::unique_ptr<Network> network) {
  auto device = std::make_shared<HostDevice>(group.members.wait_policy);
  auto wire = std::make_unique<HostWire>(group, device, std::move(network));
  return make_staged_transport(group, std::move(device), std::move(wire));
}

}  // namespace brigade
