// The collectives under the staged transport, which run on a GPU's stream.
#pragma once

#include <exception>
#include <string>

#include "device/device.h"
#include "transport/exact.h"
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

  virtual std::string name() const = 0;
  virtual bool can_sum(DType type) const = 0;
  virtual void sum(Stream stream, void* data, std::size_t count, DType type) = 0;
  virtual void allreduce(Stream stream, void* data, std::size_t count, Exact exact) = 0;
  // Block r of `send` goes to rank r, and block r of `receive` comes from it.
  virtual void all_to_all(Stream stream, const void* send, void* receive,
                          std::size_t block_bytes) = 0;
  // In place: block r of `blocks` comes from rank r.
  virtual void all_gather(Stream stream, void* blocks, std::size_t block_bytes) = 0;
  virtual void broadcast(Stream stream, void* data, std::size_t bytes, int root) = 0;

  // Frees a stream that is stuck in this wire.
  virtual void abort(std::exception_ptr error) = 0;
  // The transport is being destroyed, and is about to wait for its stream. A GPU may be steps
  // behind the host, and the peers need that work done, so by default the stream is left to drain.
  virtual void close() {}
};

}  // namespace brigade
