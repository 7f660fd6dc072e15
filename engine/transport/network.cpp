#include "transport/network.h"

#include <algorithm>
#include <utility>

namespace brigade {
namespace {

using namespace std::chrono_literals;

class AwaitedRequest final : public Awaited {
 public:
  AwaitedRequest(Request& request, WaitKind kind,
                 const std::function<std::string(std::span<const int>)>& timeout_message,
                 const WaitPolicy& wait_policy)
      : request_(request),
        kind_(kind),
        timeout_message_(timeout_message),
        wait_policy_(wait_policy) {}

  Poll poll() override {
    const auto start = Clock::now();
    if (request_.done()) return Poll::done;
    // MPI does not say whether a poll moved data, but one that did takes longer.
    const auto end = Clock::now();
    if (end - start > 10us) moved_ = end;
    return Poll::idle;
  }

  void sleep(Clock::duration idle, Clock::duration limit) override {
    if (request_.sleep(limit)) return;
    if (kind_ == WaitKind::arrival)
      return Awaited::sleep(idle, std::min<Clock::duration>(limit, 5ms));
    if (Clock::now() - moved_ < 200us && idle < 10s && wait_policy_.try_yield()) return;
    Awaited::sleep(idle / 8, std::min<Clock::duration>(limit, 2ms));
  }

  std::string timeout_message() override { return timeout_message_(request_.missing()); }

 private:
  Request& request_;
  WaitKind kind_;
  const std::function<std::string(std::span<const int>)>& timeout_message_;
  const WaitPolicy& wait_policy_;
  Clock::time_point moved_ = Clock::now();
};

class NetworkRendezvous final : public Rendezvous {
 public:
  NetworkRendezvous(std::unique_ptr<Network> network, Membership members)
      : network_(std::move(network)), members_(std::move(members)) {}

  std::vector<std::string> all_gather(const std::string& mine) override {
    fault_.check();
    sizes_.assign(members_.size(), mine.size());
    finish(*network_->all_gather(sizes_.data(), sizeof sizes_[0]));

    const std::size_t block = *std::max_element(sizes_.begin(), sizes_.end());
    blocks_.assign(block * members_.size(), '\0');
    mine.copy(blocks_.data() + block * members_.rank, block);
    finish(*network_->all_gather(blocks_.data(), block));

    std::vector<std::string> all(members_.size());
    for (int rank = 0; rank < members_.size(); ++rank) {
      all[rank] = blocks_.substr(rank * block, sizes_[rank]);
    }
    return all;
  }

  std::string consult(const std::string& mine, const Decide& decide) override {
    return decide(all_gather(mine)).at(members_.rank);
  }

 private:
  void finish(Request& request) {
    const auto timeout_message = [&](std::span<const int> missing) {
      return describe_absence(members_, missing);
    };
    wait_for(request, WaitKind::arrival, timeout_message, members_.meeting_policy(), fault_);
  }

  std::unique_ptr<Network> network_;
  Membership members_;
  Fault fault_;
  std::vector<std::uint64_t> sizes_;
  std::string blocks_;
};

}  // namespace

void wait_for(Request& request, WaitKind kind,
              const std::function<std::string(std::span<const int>)>& timeout_message,
              const WaitPolicy& wait_policy, Fault& fault) {
  AwaitedRequest awaited(request, kind, timeout_message, wait_policy);
  try {
    wait(awaited, wait_policy, fault);
  } catch (const TimeoutError&) {
    request.give_up();
    throw;
  }
}

// Few flags go to everyone at once. Many are first combined by an owner, which costs a second trip
// but keeps a rank's traffic from growing with the number of ranks.
void bitwise_or(Network& network, const Membership& members, std::span<std::uint8_t> flags,
                std::size_t most_gathered, const std::function<std::byte*(std::size_t)>& stage,
                const std::function<void(Request&)>& finish) {
  if (flags.empty()) return;
  const auto ranks = static_cast<std::size_t>(members.size());
  const auto combine = [&](const std::byte* blocks, std::span<std::byte> into) {
    for (std::size_t rank = 0; rank < ranks; ++rank) {
      for (std::byte& flag : into) flag |= *blocks++;
    }
  };
  const auto mine = std::as_writable_bytes(flags);
  if (mine.size() * ranks <= most_gathered) {
    std::byte* all = stage(mine.size() * ranks);
    std::ranges::copy(mine, all + mine.size() * members.rank);
    finish(*network.all_gather(all, mine.size()));
    return combine(all, mine);
  }
  const std::size_t block = (mine.size() + ranks - 1) / ranks;
  std::byte* whole = stage(2 * block * ranks);
  std::byte* received = whole + block * ranks;
  std::ranges::copy(mine, whole);
  finish(*network.all_to_all(whole, received, block));
  combine(received, {whole + block * members.rank, block});
  finish(*network.all_gather(whole, block));
  std::copy_n(whole, mine.size(), mine.begin());
}

std::unique_ptr<Rendezvous> network_rendezvous(std::unique_ptr<Network> network,
                                               Membership members) {
  return std::make_unique<NetworkRendezvous>(std::move(network), std::move(members));
}

}  // namespace brigade
