#include "torch/backend/watched_network.h"

#include <brigade/error.h>

#include <map>
#include <utility>

#include "trace/loss.h"

namespace brigade::backend {
namespace {

constexpr std::chrono::milliseconds time_between_polls{250};
// What a peer sent before it left may still be on its way.
constexpr int polls_after_leaving = 8;

class WatchedNetwork final : public Network {
 public:
  WatchedNetwork(std::unique_ptr<Network> inner, std::shared_ptr<const Gloo> gloo,
                 std::vector<int> ranks, Membership members)
      : inner_(std::move(inner)),
        gloo_(std::move(gloo)),
        ranks_(std::move(ranks)),
        members_(std::move(members)) {}

  const char* name() const override { return inner_->name(); }
  std::unique_ptr<Request> send(Tag tag, std::span<const Transfer> transfers) override {
    return std::make_unique<Watched>(*this, inner_->send(tag, transfers));
  }
  std::unique_ptr<Request> receive(Tag tag, std::span<const Transfer> transfers) override {
    return std::make_unique<Watched>(*this, inner_->receive(tag, transfers));
  }
  std::size_t message_bytes() const override { return inner_->message_bytes(); }
  bool drive() override { return inner_->drive(); }
  void hang_up() override { gloo_->hang_up(); }

 private:
  class Watched final : public Request {
   public:
    Watched(const WatchedNetwork& network, std::unique_ptr<Request> inner)
        : network_(network), inner_(std::move(inner)) {}

    bool done() override {
      if (inner_->done()) return true;
      if (Clock::now() - looked_ < time_between_polls) return false;
      looked_ = Clock::now();
      for (const int peer : inner_->missing()) look_at(network_.ranks_[peer]);
      return false;
    }
    std::vector<int> missing() override { return inner_->missing(); }

   private:
    void look_at(int rank) {
      const Membership& members = network_.members_;
      try {
        network_.gloo_->check_connection(rank);
      } catch (const std::exception&) {
        if (++absences_[rank] <= polls_after_leaving) return;
        throw PeerError(members.describe_stall(
            "a collective", cat(members.describe(rank), " has left, died or given up.",
                                trace::explain_loss(members, rank))));
      }
    }

    const WatchedNetwork& network_;
    const std::unique_ptr<Request> inner_;
    Clock::time_point looked_ = Clock::now();
    std::map<int, int> absences_;
  };

  const std::unique_ptr<Network> inner_;
  const std::shared_ptr<const Gloo> gloo_;
  const std::vector<int> ranks_;
  const Membership members_;
};

}  // namespace

std::unique_ptr<Network> watched_by_gloo(std::unique_ptr<Network> network,
                                         std::shared_ptr<const Gloo> gloo, std::vector<int> ranks,
                                         Membership members) {
  return std::make_unique<WatchedNetwork>(std::move(network), std::move(gloo), std::move(ranks),
                                          std::move(members));
}

}  // namespace brigade::backend
