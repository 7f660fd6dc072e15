#include "transport/blocking_network.h"

#include <algorithm>

#include "transport/slicing.h"

namespace brigade {
namespace {

// The caller's memory goes through the buffer in pieces of about this size.
constexpr std::size_t piece_bytes = 4 << 20;

}  // namespace

void BlockingNetwork::broadcast(void* data, std::size_t bytes, int root) {
  for (std::size_t done = 0; done < bytes; done += piece_bytes) {
    const std::size_t size = std::min(piece_bytes, bytes - done);
    std::byte* piece = static_cast<std::byte*>(data) + done;
    std::byte* copy = buffer(size);
    if (members_.rank == root) std::memcpy(copy, piece, size);
    finish(*network_->broadcast(copy, size, root));
    if (members_.rank != root) std::memcpy(piece, copy, size);
  }
}

void BlockingNetwork::all_gather(void* blocks, std::size_t block_bytes) {
  const std::size_t most = piece_bytes / members_.size() + 1;
  for (std::size_t done = 0; done < block_bytes; done += most) {
    const std::size_t size = std::min(most, block_bytes - done);
    std::byte* pieces = static_cast<std::byte*>(blocks) + done;
    finish(*start_gather(pieces + members_.rank * block_bytes, size));
    for (int rank = 0; rank < members_.size(); ++rank) {
      std::memcpy(pieces + rank * block_bytes, buffer_.get() + rank * size, size);
    }
  }
}

// Few flags go to everyone at once. Many are first combined by the owner of their slice, which
// costs a second trip but keeps a rank's traffic from growing with the number of ranks.
void BlockingNetwork::allreduce_or(std::span<std::uint8_t> flags) {
  if (flags.empty()) return;
  const auto combine = [&](const std::byte* blocks, std::span<std::byte> into) {
    for (int rank = 0; rank < members_.size(); ++rank) {
      for (std::byte& flag : into) flag |= *blocks++;
    }
  };
  const auto mine = std::as_writable_bytes(flags);
  if (mine.size() * members_.size() <= most_gathered_) {
    finish(*start_gather(mine.data(), mine.size()));
    return combine(buffer_.get(), mine);
  }
  const Slicing slicing = Slicing::one_chunk(mine.size(), members_.size());
  std::byte* whole = buffer(2 * slicing.padded_count());
  std::byte* received = whole + slicing.padded_count();
  std::ranges::copy(mine, whole);
  finish(*network_->all_to_all(whole, received, slicing.width()));
  combine(received, {whole + slicing.start(0, members_.rank), slicing.width()});
  finish(*network_->all_gather(whole, slicing.width()));
  std::copy_n(whole, mine.size(), mine.begin());
}

std::unique_ptr<Request> BlockingNetwork::start_gather(const void* mine, std::size_t bytes) {
  std::byte* all = buffer(bytes * members_.size());
  std::memcpy(all + bytes * members_.rank, mine, bytes);
  return network_->all_gather(all, bytes);
}

void BlockingNetwork::finish(Request& request, WaitKind kind) {
  const auto timeout_message = [&](std::span<const int> missing) {
    return describe_timeout(members_, ops_.running(), missing);
  };
  wait_for(request, kind, timeout_message, members_.wait_policy, ops_.device.fault());
}

std::byte* BlockingNetwork::buffer(std::size_t bytes) {
  if (!buffer_ || bytes > buffer_bytes_) {
    buffer_ = ops_.device.allocate(bytes);
    buffer_bytes_ = bytes;
  }
  return buffer_.get();
}

}  // namespace brigade
