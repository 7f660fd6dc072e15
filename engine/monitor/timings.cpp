#include "monitor/timings.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <mutex>
#include <set>
#include <utility>

#include "core/system.h"
#include "kernels/number.h"

namespace brigade::monitor {
namespace {

constexpr std::size_t recent_steps = 21;
constexpr std::size_t most_hosts_named = 4;

using Packed = std::array<BFloat, 4>;
static_assert(sizeof(Packed) == Timings::bytes_per_rank);
// A lap that is not ready travels with a negative time.
constexpr Lap not_ready{-1};

// Gives each lap of one step its Split.
class Splitter {
 public:
  explicit Splitter(std::span<const Lap> laps)
      : least_(std::ranges::min(laps, {}, &Lap::communicating).communicating()),
        communication_(std::ranges::min(laps, {}, &Lap::in_round).in_round) {}

  // What all ranks spend in the script's own collectives counts as coming before backward.
  Split operator()(const Lap& lap) const {
    return {lap.whole(), lap.before + least_ - communication_, lap.backward, communication_,
            lap.communicating() - least_};
  }

 private:
  float least_;
  float communication_;
};

constexpr std::array parts{&Split::step, &Split::before, &Split::backward, &Split::communication,
                           &Split::waiting};

// All of a process's wrappers wait for the same ranks, and the log names each only once.
bool is_news(std::span<const int> ranks) {
  static std::mutex mutex;
  static std::set<int> named;
  const std::lock_guard lock(mutex);
  const std::size_t before = named.size();
  named.insert(ranks.begin(), ranks.end());
  return named.size() > before;
}

std::string describe_hosts(const std::set<std::string>& hosts) {
  std::string text;
  std::size_t count = 0;
  for (const std::string& host : hosts) {
    if (count == most_hosts_named) return cat(text, " and ", hosts.size() - count, " more");
    text += cat(count++ == 0 ? "" : ", ", host);
  }
  return text;
}

}  // namespace

Timings::Timings(std::shared_ptr<Channel> channel)
    : channel_(std::move(channel)),
      totals_(channel_->members().size()),
      detector_(totals_.size()) {}

void Timings::write(std::span<std::uint8_t> bytes) {
  const Lap lap = laps.oldest().value_or(not_ready);
  const Packed packed{to_bfloat(lap.before), to_bfloat(lap.backward), to_bfloat(lap.in_round),
                      to_bfloat(lap.elsewhere)};
  std::memcpy(&bytes[channel_->members().rank * sizeof packed], &packed, sizeof packed);
}

// The ranks send the same round's lap until all have it ready.
void Timings::read(std::span<const std::uint8_t> bytes) {
  std::vector<Lap> all(totals_.size());
  for (std::size_t rank = 0; rank < all.size(); ++rank) {
    Packed packed;
    std::memcpy(&packed, &bytes[rank * sizeof packed], sizeof packed);
    all[rank] = {widen(packed[0]), widen(packed[1]), widen(packed[2]), widen(packed[3])};
    if (all[rank].before < 0) return;
  }
  laps.drop_oldest();
  if (std::ranges::any_of(all, [](const Lap& lap) { return lap.whole() == 0; })) return;

  ++steps_;
  const Splitter splitter(all);
  for (std::size_t rank = 0; rank < all.size(); ++rank) {
    const Split split = splitter(all[rank]);
    for (const auto part : parts) totals_[rank].*part += split.*part;
  }
  if (latest_.size() == recent_steps) latest_.pop_front();
  for (const Stragglers& found : detector_.add(latest_.emplace_back(std::move(all)))) report(found);
}

void Timings::report(const Stragglers& stragglers) {
  const Membership& members = channel_->members();
  const auto all_hosts = channel_->all_gather(host_name());
  std::set<std::string> hosts;
  Finding finding;
  for (const int rank : stragglers.ranks) {
    hosts.insert(all_hosts[rank]);
    finding.ranks.push_back(members.global_ranks[rank]);
  }
  finding.text =
      stragglers.describe(cat(describe_ranks(finding.ranks), " (on ", describe_hosts(hosts), ")"));
  if (members.rank == 0 && is_news(finding.ranks)) members.log.warning(finding.text);
  findings_.push_back(std::move(finding));
}

std::optional<Timings::Recent> Timings::recent() const {
  if (latest_.empty()) return std::nullopt;
  const Membership& members = channel_->members();
  std::vector<Split> mine;
  std::vector<double> sums(totals_.size());
  std::vector<double> worst(totals_.size());
  for (const std::vector<Lap>& all : latest_) {
    mine.push_back(Splitter(all)(all[members.rank]));
    for (std::size_t rank = 0; rank < all.size(); ++rank) {
      sums[rank] += all[rank].own();
      worst[rank] = std::max<double>(worst[rank], all[rank].own());
    }
  }
  // One checkpoint does not make a rank the slowest, and a loader that stalls now and then does.
  for (std::size_t rank = 0; rank < sums.size() && mine.size() > 1; ++rank)
    sums[rank] -= worst[rank];
  Recent recent{{}, members.global_ranks[std::ranges::max_element(sums) - sums.begin()]};
  for (const auto part : parts) {
    const auto middle = mine.begin() + static_cast<std::ptrdiff_t>(mine.size() / 2);
    std::ranges::nth_element(mine, middle, {}, part);
    recent.medians.*part = (*middle).*part;
  }
  return recent;
}

}  // namespace brigade::monitor
