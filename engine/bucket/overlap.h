// Decides whether a GPU's buckets may leave during backward.
//
// Two NCCL communicators deadlock if ranks call them in different orders. When a bucket fills
// depends on what each rank's backward did, so its launch is safe only where backward makes no
// collectives of its own. The first round finds out, with its launches held until the close. If a
// later backward makes one after all, each rank that comes to it first launches all its remaining
// buckets (Round::launch_early), which gives all ranks one order again.
//
// transport/launch_order.h makes the GPUs keep to the order of the calls.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "transport/channel.h"

namespace brigade {

// How many GPU collectives the process has started so far, by the name of their group.
using CollectiveCounts = std::map<std::string, std::uint64_t>;

// For its reducer's thread.
class Overlap {
 public:
  Overlap() = default;
  Overlap(std::function<CollectiveCounts()> count, Log log)
      : count_(std::move(count)), log_(std::move(log)) {}

  // One round's. The default is for a round in which no GPU has a peer.
  struct Decision {
    enum class Launch : std::uint8_t {
      freely,        // or the user vouches that all ranks' backwards make their calls in one order
      while_quiet,   // until backward makes a collective
      at_the_close,  // the buckets are held
    } launch = Launch::freely;
    std::optional<CollectiveCounts> at_start{};
  };
  // As a backward first meets the reducer.
  Decision decide(bool vouched) const;
  // At its close: whether this rank's backward made collectives of its own.
  bool saw_collectives(const Decision& decision) const;
  // After a round that no rank abandoned: whether any rank's did. A collective may involve only
  // some of the ranks, and all must hold or none.
  void learn(bool collectives);
  // Collective, after a round that some rank abandoned: whether the members of each group made
  // equally many collectives. If not, some GPU is waiting in one that a peer has skipped. `groups`
  // are those that this rank belongs to.
  bool in_step(const CollectiveCounts& at_start, std::span<const std::string> groups,
               Channel& channel) const;
  // Logs why buckets are held, once for each reason.
  void tell(std::string_view reason, std::string_view cure);

 private:
  enum class Backward : std::uint8_t { unknown, quiet, communicates };

  std::function<CollectiveCounts()> count_;
  Log log_;
  Backward backward_ = Backward::unknown;  // the same on every rank
  std::set<std::string_view> told_;
};

}  // namespace brigade
