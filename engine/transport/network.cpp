#include "transport/network.h"

#include <algorithm>
#include <utility>

namespace brigade {
namespace {

using namespace std::chrono_literals;

class NetworkRendezvous final : public Rendezvous {
 public:
  NetworkRendezvous(std::unique_ptr<Network> network, Membership members)
      : network_(std::move(network)), members_(std::move(members)) {}

  std::vector<std::string> all_gather(const std::string& mine) override {
    fault_.check();
    return all_gather_texts(members_, mine, blocks_, [&](std::size_t bytes) {
      const auto* blocks = reinterpret_cast<const std::byte*>(blocks_.data());
      std::vector<Transfer> own;
      std::vector<Transfer> theirs;
      for (int peer = 0; peer < members_.size() && bytes > 0; ++peer) {
        if (peer == members_.rank) continue;
        own.push_back({peer, blocks + members_.rank * bytes, bytes});
        theirs.push_back({peer, blocks + peer * bytes, bytes});
      }
      const auto receives = network_->receive(Tag::partial, theirs);
      const auto sends = network_->send(Tag::partial, own);
      finish(*receives);
      finish(*sends);
    });
  }

  std::string consult(const std::string& mine, const Decide& decide) override {
    return decide(all_gather(mine)).at(members_.rank);
  }

 private:
  void finish(Request& request) {
    const auto timeout_message = [&](std::span<const int> missing) {
      return describe_absence(members_, missing);
    };
    members_.while_meeting([&] {
      wait_for(request, WaitKind::arrival, timeout_message, members_.meeting_policy(), fault_);
    });
  }

  std::unique_ptr<Network> network_;
  Membership members_;
  Fault fault_;
  std::string blocks_;  // it outlives a request that is given up
};

}  // namespace

void wait_for(Request& request, WaitKind kind,
              const std::function<std::string(std::span<const int>)>& timeout_message,
              const WaitPolicy& wait_policy, Fault& fault) {
  auto moved = Clock::now();
  const auto poll = [&] {
    const auto start = Clock::now();
    if (request.done()) return Poll::done;
    // MPI does not say whether a poll moved data, but one that did takes longer.
    if (const auto end = Clock::now(); end - start > 10us) moved = end;
    return Poll::idle;
  };
  const auto sleep = [&](Clock::duration idle, Clock::duration limit) {
    if (request.sleep(limit)) return;
    if (kind == WaitKind::arrival) return nap(idle, std::min<Clock::duration>(limit, 5ms));
    if (Clock::now() - moved < 200us && idle < 10s && wait_policy.try_yield()) return;
    nap(idle / 8, std::min<Clock::duration>(limit, 2ms));
  };
  try {
    wait({poll, [&] { return timeout_message(request.missing()); }, std::ref(sleep)}, wait_policy,
         fault);
  } catch (const TimeoutError&) {
    request.give_up();
    throw;
  }
}

std::unique_ptr<Rendezvous> network_rendezvous(std::unique_ptr<Network> network,
                                               Membership members) {
  return std::make_unique<NetworkRendezvous>(std::move(network), std::move(members));
}

}  // namespace brigade
