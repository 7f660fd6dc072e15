// The collectives under the staged transport: NCCL on a GPU, a Network on the host.
#pragma once

#include <brigade/error.h>

#include <exception>
#include <span>
#include <string>

#include "device/device.h"
#include "transport/op_tracker.h"

namespace brigade {

// Calls come from one thread at a time, but for abort(), and queue their work on a stream of the
// transport's device. Work that fails sets the device's fault, which its events then throw.
//
// A wire for GPUs derives from GpuWire, which has the first three methods.
class Wire {
 public:
  virtual ~Wire() = default;

  virtual OpTracker& ops() = 0;
  // Around each operation, which may make several of the calls below. end() gives its post event.
  virtual void begin(Stream stream, const Header& header) = 0;
  virtual EventPtr end(Stream stream) = 0;

  // These mean what Network's do, and take memory that the device has allocated.
  virtual std::string name() const = 0;
  virtual bool can_sum(DType type) const = 0;
  virtual void sum(Stream stream, void* data, std::size_t count, DType type) = 0;
  virtual void all_to_all(Stream stream, const void* send, void* receive,
                          std::size_t block_bytes) = 0;
  virtual void all_gather(Stream stream, void* blocks, std::size_t block_bytes) = 0;

  // These take any memory of the device's kind.
  virtual void broadcast(Stream stream, void* data, std::size_t bytes, int root) = 0;
  virtual void all_gather_any(Stream stream, void* blocks, std::size_t block_bytes) {
    all_gather(stream, blocks, block_bytes);
  }
  // Flags are on the host, so only the host's wire is asked.
  virtual void allreduce_or(Stream /*stream*/, std::span<std::uint8_t> /*flags*/) {
    throw Error(name() + " carries no flags");
  }

  // Frees a stream that is stuck in this wire. The host's wire also waits until its stream is idle.
  virtual void abort(std::exception_ptr error) = 0;
  // The transport is being destroyed, and is about to wait for its stream. A GPU may be steps
  // behind the host, and the peers need that work done, so by default the stream is left to drain.
  virtual void close() {}
};

}  // namespace brigade
