#include "torch/gloo_network.h"

#include <ATen/ops/from_blob.h>
#include <ATen/record_function.h>

#include <array>
#include <deque>
#include <utility>

namespace brigade {
namespace {

// Gloo can wait for only one message at a time, so they are waited for in turn.
class Messages final : public Request {
 public:
  Messages(const Gloo& gloo, std::span<const int> ranks) : gloo_(gloo), ranks_(ranks) {}

  template <class Start>
  void add(int peer, const Start& start) {
    try {
      pending_.push_back({peer, start()});
    } catch (const std::exception& error) {
      refusal_.emplace(error.what(), ranks_[peer]);
    }
  }

  bool done() override {
    for (; !pending_.empty(); pending_.pop_front()) {
      const auto& [peer, work] = pending_.front();
      if (!following_) following_ = gloo_.follow_message(work, ranks_[peer]);
      if (!following_->done()) return false;
      following_.reset();
    }
    if (refusal_) throw gloo_.failure(refusal_->first, refusal_->second);
    return true;
  }

  bool sleep(Clock::duration /*limit*/) override { return true; }
  std::vector<int> missing() override { return {pending_.front().peer}; }

 private:
  struct Pending {
    int peer;
    c10::intrusive_ptr<c10d::Work> work;
  };

  const Gloo& gloo_;
  std::span<const int> ranks_;
  std::deque<Pending> pending_;
  std::unique_ptr<Request> following_;
  std::optional<std::pair<std::string, int>> refusal_;  // Gloo's words, and the peer
};

class GlooNetwork final : public Network {
 public:
  GlooNetwork(std::shared_ptr<const Gloo> gloo, std::vector<int> ranks)
      : gloo_(std::move(gloo)),
        ranks_(std::move(ranks)),
        sent_(ranks_.size()),
        received_(ranks_.size()) {
    for (const int rank : ranks_) {
      if (rank != (*gloo_)->getRank()) gloo_->watch(rank);
    }
  }

  const char* name() const override { return "gloo"; }

  std::unique_ptr<Request> send(Tag tag, std::span<const Transfer> transfers) override {
    return start(&c10d::Backend::send, sent_, tag, transfers);
  }
  std::unique_ptr<Request> receive(Tag tag, std::span<const Transfer> transfers) override {
    return start(&c10d::Backend::recv, received_, tag, transfers);
  }

  bool can_cancel() const override { return true; }
  void hang_up() override { gloo_->hang_up(); }

 private:
  // For each peer and tag, the device of the next message. They take the devices in turn.
  using Turns = std::vector<std::array<int, tag_count>>;

  template <class Call>
  std::unique_ptr<Request> start(Call call, Turns& turns, Tag tag,
                                 std::span<const Transfer> transfers) {
    // A receive may outlive a profile, and would then write to what the profiler has freed.
    const at::DisableRecordFunctionGuard unprofiled;
    auto messages = std::make_unique<Messages>(*gloo_, ranks_);
    for (const Transfer& transfer : transfers) {
      const int devices = gloo_->devices();
      int& turn = turns[transfer.peer][static_cast<int>(tag)];
      const int number = Gloo::first_own_tag + 1 + static_cast<int>(tag) * devices +
                         std::exchange(turn, (turn + 1) % devices);
      std::vector tensors{at::from_blob(const_cast<std::byte*>(transfer.data),
                                        {static_cast<std::int64_t>(transfer.bytes)}, at::kByte)};
      messages->add(transfer.peer,
                    [&] { return ((**gloo_).*call)(tensors, ranks_[transfer.peer], number); });
    }
    return messages;
  }

  const std::shared_ptr<const Gloo> gloo_;
  const std::vector<int> ranks_;
  Turns sent_;
  Turns received_;
};

}  // namespace

std::unique_ptr<Network> gloo_network(std::shared_ptr<const Gloo> gloo, std::vector<int> ranks) {
  return std::make_unique<GlooNetwork>(std::move(gloo), std::move(ranks));
}

}  // namespace brigade
