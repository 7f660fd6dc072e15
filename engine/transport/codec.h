// A codec says how a bucket's values travel between ranks. The hierarchical and staged transports
// move the bytes that the codec makes. The shm transport reads only number_type(), and rounds and
// divides in its own pass.
//
//   gradients ─encode→ partials ─(travel)→ combine → results ─(travel)→ decode → slots
//
// A codec has no state, and any thread may use it. It works on blocks, which are runs of values
// that are encoded together. Every `count` below is of values.
#pragma once

#include <optional>
#include <span>

#include "device/device.h"
#include "kernels/cpu/kernels.h"
#include "transport/topology.h"

namespace brigade {

struct Reduction;

class Codec {
 public:
  using Inputs = std::span<const void* const>;

  // The codec that sends each value as a number of that type.
  static const Codec& of(DType type);
  virtual ~Codec() = default;

  virtual const char* name() const = 0;
  virtual std::size_t block_values() const { return 1; }
  virtual std::size_t block_bytes() const = 0;
  std::size_t bytes(std::size_t count) const {
    return (count + block_values() - 1) / block_values() * block_bytes();
  }

  // Set if the values travel as plain numbers. NCCL can then add them as they are, and the shm
  // transport rounds each input and the mean to that type, as if they had travelled in it. Any
  // other codec is not used within shared memory.
  virtual std::optional<DType> number_type() const { return std::nullopt; }
  bool leaves_alone(DType type) const { return number_type() == type; }

  // Between hosts. Partials may be wider than results, so that a host's sum loses nothing.
  virtual std::size_t partial_bytes(const Reduction& /*job*/, const Topology& /*topology*/) const {
    return block_bytes();
  }
  // From whole blocks of the gradients of this host's ranks, to the host's partials.
  virtual void encode(const Reduction& job, const Topology& topology, Inputs gradients,
                      void* partials, std::size_t count) const = 0;
  // From whole blocks of every host's partials, to their mean. It may be written over one of them.
  virtual void combine(const Reduction& job, const Topology& topology, Inputs partials,
                       void* results, std::size_t count) const = 0;
  // Writes values from number `first` of the results on into `slot`, and measures them there.
  virtual void decode(const Reduction& job, const std::byte* results, std::size_t first,
                      std::size_t count, void* slot, cpu::Probe probe) const = 0;

  // On a GPU, where each call queues its work on `stream`. The job's spans count from the start of
  // `buffer`. combine() is left out if the wire adds the buffers itself.
  bool is_summed_by_wire(const Reduction& job) const;
  virtual void encode(const Reduction& job, Device& gpu, Stream stream, void* buffer) const = 0;
  virtual void combine(const Reduction& job, Device& gpu, Stream stream, Inputs partials,
                       void* results, std::size_t count) const = 0;
  virtual void decode(const Reduction& job, Device& gpu, Stream stream, const void* buffer,
                      void* slots) const = 0;
};

}  // namespace brigade
