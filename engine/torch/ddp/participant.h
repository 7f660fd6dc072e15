// How a feature other than the gradients takes part in a round: the module's buffers, the timings,
// malloc, the search for drift, and the overlap of GPU buckets with backward. A participant keeps
// its own state, and tells the peers what it must by a flag or by bytes that travel with the flags.
//
// The calls come under the reducer's lock, in the order in which they are declared, and on all
// ranks in the same rounds. Participants (round.h) lists who takes part.
#pragma once

#include <cstdint>
#include <span>

#include "bucket/flags.h"
#include "torch/ddp/replica.h"

namespace brigade::ddp {

// Why there is a round. Only a backward's round has gradients of this rank's.
enum class Cause : std::uint8_t {
  backward,
  no_gradient,    // a backward through a partly frozen model has reached nothing that trains
  join,           // this rank has run out of inputs, and shadows its peers' round
  changed_model,  // a forward has found new parameters, which need a plan and rank 0's values
};

// What a participant sees of a round that is closing.
struct Close {
  Replica& replica;
  Cause cause;
  Flags& flags;                   // this rank's in on_flush(), and later the OR of all ranks'
  std::span<std::uint8_t> bytes;  // the participant's own part of flags.extra()
};

class Participant {
 public:
  virtual ~Participant() = default;

  // The replica has a new channel and a plan. Whatever was made for earlier members must go.
  virtual void on_connect(Replica&) {}
  // The channel is about to close, and nothing may go on holding it.
  virtual void on_disconnect() {}
  // How many bytes the participant sends with the flags.
  virtual std::size_t extra_bytes(const Replica&) const { return 0; }

  virtual void on_open(Replica&) {}
  // The flags are about to be sent. This must not wait for a peer. It is skipped if backward has
  // raised, and an exception here abandons the round.
  virtual void on_flush(const Close&) {}
  // The peers' flags have come. Some ranks may have abandoned the round.
  virtual void on_flags(const Close&) {}
  // All ranks have their means. An exception here keeps the round from counting as a training step.
  virtual void verify_step(const Close&) {}
  // The round has been counted as a training step.
  virtual void on_step(const Close&) {}
};

}  // namespace brigade::ddp
