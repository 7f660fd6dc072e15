// Finds replicas whose weights have drifted apart. Replicas that start equal and get the same
// gradients must stay equal, bit for bit. There are two checks:
//
//   sample   In every round, a few values of a few parameters, other ones each time. Their
//            checksums travel with the flags. Drift may be meant, so this only warns, and only
//            once.
//   whole    For `check_replicas_every`: the checksums of all parameters. A difference is a
//            MismatchError on every rank, which names a parameter and the odd ranks.
//
// A rank that has joined no longer trains, so its weights are meant to fall behind, and neither
// check compares them.
#pragma once

#include <array>
#include <map>
#include <optional>
#include <vector>

#include "torch/ddp/participant.h"

namespace brigade::ddp {

class DriftCheck final : public Participant {
 public:
  static constexpr std::size_t most_sampled = 16;  // parameters

  std::uint64_t whole_every = 0;  // rounds; 0 is never

  // Takes memory for the plan's GPUs now. In a round, taking it could wait for a peer's collective.
  void on_connect(Replica& replica) override;
  std::size_t extra_bytes(const Replica&) const override { return sizeof(Checksums); }
  // Sends the sample. A GPU's values go in a later round, if they have reached the host by then.
  void on_flush(const Close& close) override;
  void on_flags(const Close& close) override;
  void on_step(const Close& close) override;

 private:
  // For each parameter a checksum and its complement. A bit that differs between ranks ends up set
  // in both, and a rank that leaves both zero takes no part.
  using Checksums = std::array<std::array<std::uint16_t, 2>, most_sampled>;

  void take_sample(Model& model, Channel& channel, std::uint64_t number);

  std::optional<std::uint64_t> sample_number_;  // of the sample below, the same on all ranks
  std::vector<std::string> names_;
  std::vector<std::string_view> values_;  // for each name; empty if the parameter is left out
  std::string on_host_;
  // Memory that kernels write and the host reads.
  std::map<DeviceId, std::shared_ptr<Statistics>> from_gpus_;
  EventPtr arrival_;       // done when a GPU's values have reached the host
  bool has_sent_ = false;  // in this round
  bool warned_ = false;
};

}  // namespace brigade::ddp
