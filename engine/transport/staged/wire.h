// The collectives under the staged transport: NCCL on a GPU, a Network on the host.
#pragma once

#include <brigade/error.h>

#include <exception>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "device/device.h"
#include "transport/header.h"

namespace brigade {

// Calls queue their work on a stream of the transport's device, and mean what Network's do.
class Wire {
 public:
  virtual ~Wire() = default;
  virtual std::string name() const = 0;

  // Comes first in every operation, which may then make several of the calls below.
  virtual void announce(Stream stream, const Header& header) = 0;

  // Comes last in every operation, and returns its post event.
  virtual EventPtr conclude(Stream stream) = 0;

  // As Transport's.
  virtual std::vector<Header> take_unchecked() { return {}; }

  virtual bool can_sum(DType type) const = 0;
  virtual void sum(Stream stream, void* data, std::size_t count, DType type) = 0;
  virtual void all_to_all(Stream stream, const void* send, void* receive,
                          std::size_t block_bytes) = 0;
  virtual void all_gather(Stream stream, void* blocks, std::size_t block_bytes) = 0;
  virtual void broadcast(Stream stream, void* data, std::size_t bytes, int root) = 0;
  // In place. Hosts agree among themselves, so only a host's wire is asked.
  virtual void bitwise_or(Stream /*stream*/, std::span<std::uint8_t> /*flags*/) {
    throw Error(name() + " carries no agreement");
  }

  // Frees a stream that is stuck in this wire. A host's wire also waits until its stream is idle.
  virtual void abort(std::exception_ptr error) = 0;
  // The transport is being destroyed, and is about to wait for its stream.
  virtual void close(std::exception_ptr error) { abort(std::move(error)); }
};

}  // namespace brigade
