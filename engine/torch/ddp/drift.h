// Finds replicas whose weights have drifted apart. Those that start equal and get the same
// gradients must stay equal, bit for bit. A round's close calls these, under the reducer's lock.
#pragma once

#include <array>
#include <map>
#include <optional>
#include <vector>

#include "torch/ddp/model.h"
#include "transport/channel.h"

namespace brigade::ddp {

// Compares a few values of a few parameters in every round, other ones each time. Their checksums
// ride with the round's flags. Drift may be meant, so it only warns, and only once.
class DriftSample {
 public:
  static constexpr std::size_t most_parameters = 16;
  // For each parameter a checksum and its complement. A bit that differs between ranks ends up set
  // in both, and a rank that leaves them zero takes no part.
  using Words = std::array<std::array<std::uint16_t, 2>, most_parameters>;

  DriftSample() = default;
  // Takes memory for the plan's GPUs now. In a round that could wait for a peer's collective.
  explicit DriftSample(const BucketReducer& reducer);

  // As backward ends. `round` is the same on all ranks. A GPU's values are sent in a later round,
  // if they have reached the host by then.
  void write(Model& model, Channel& channel, std::uint64_t round, std::span<std::uint8_t> bytes);
  // With the OR of all ranks' bytes. They are not `comparable` if a rank failed, or changed its
  // model.
  void read(std::span<const std::uint8_t> bytes, bool comparable, const Log& log);

 private:
  void take(Model& model, Channel& channel, std::uint64_t turn);

  std::optional<std::uint64_t> turn_;  // of the sample below
  std::vector<std::string> names_;
  std::vector<std::string_view> values_;  // for each name; empty if it is left out
  std::string on_host_;
  std::map<DeviceId, std::shared_ptr<Statistics>>
      from_gpus_;  // memory that kernels write and the host reads
  EventPtr taken_;
  bool has_written_ = false;  // in this round
  bool warned_ = false;
};

// For `check_replicas_every`. Collective. Throws a MismatchError on every rank, naming a parameter
// and the odd ranks, unless the parameters have the same checksums everywhere. They are in the
// order of their names.
void check_replicas(Channel& channel, std::vector<NamedTensor> parameters, std::uint64_t step);

}  // namespace brigade::ddp
