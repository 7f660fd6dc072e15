// A Network between threads, so that the code between hosts can run under the sanitizers.
//
// It is as awkward as a library may be. A message moves only when both ends have begun it, and only
// while its sender is being driven, which then reads its memory.
#pragma once

#include <algorithm>
#include <deque>
#include <map>
#include <mutex>
#include <tuple>

#include "transport/network.h"

namespace brigade::test {

struct PostOffice {
  struct End {
    Transfer transfer;
    bool done = false;
    bool dropped = false;
  };
  using Ends = std::deque<std::shared_ptr<End>>;
  using Route = std::tuple<int, int, int, Tag>;  // channel, sender, receiver

  std::mutex mutex;
  std::map<Route, Ends> sends;
  std::map<Route, Ends> receives;
  bool can_cancel = false;  // what the networks say of themselves
  // Of all that was sent.
  std::size_t bytes = 0;
  std::map<Tag, std::size_t> messages;
};

class ThreadNetwork final : public Network {
 public:
  ThreadNetwork(std::shared_ptr<PostOffice> post, int channel, int rank)
      : post_(std::move(post)), channel_(channel), rank_(rank) {}

  const char* name() const override { return "threads"; }
  bool can_cancel() const override { return post_->can_cancel; }

  std::unique_ptr<Request> send(Tag tag, std::span<const Transfer> transfers) override {
    auto request = std::make_unique<Messages>(*this);
    const std::lock_guard lock(post_->mutex);
    for (const Transfer& transfer : transfers) {
      post_->sends[{channel_, rank_, transfer.peer, tag}].push_back(request->add(transfer));
      post_->bytes += transfer.bytes;
      ++post_->messages[tag];
    }
    return request;
  }

  std::unique_ptr<Request> receive(Tag tag, std::span<const Transfer> transfers) override {
    auto request = std::make_unique<Messages>(*this);
    const std::lock_guard lock(post_->mutex);
    for (const Transfer& transfer : transfers) {
      post_->receives[{channel_, transfer.peer, rank_, tag}].push_back(request->add(transfer));
    }
    return request;
  }

  bool drive() override {
    const std::lock_guard lock(post_->mutex);
    for (auto route = post_->sends.lower_bound({channel_, rank_, 0, Tag{}});
         route != post_->sends.lower_bound({channel_, rank_ + 1, 0, Tag{}}); ++route) {
      deliver(std::get<Tag>(route->first), route->second, post_->receives[route->first]);
    }
    return true;
  }

 private:
  struct Messages final : Request {
    explicit Messages(ThreadNetwork& network) : network(network) {}
    ~Messages() override {
      const std::lock_guard lock(network.post_->mutex);
      for (const auto& end : ends) end->dropped = true;
    }

    std::shared_ptr<PostOffice::End> add(const Transfer& transfer) {
      if (transfer.bytes == 0) throw std::logic_error("an empty message");
      return ends.emplace_back(std::make_shared<PostOffice::End>(PostOffice::End{transfer}));
    }
    std::vector<int> missing() override {
      const std::lock_guard lock(network.post_->mutex);
      std::vector<int> ranks;
      for (const auto& end : ends) {
        if (!end->done) ranks.push_back(end->transfer.peer);
      }
      return ranks;
    }
    bool done() override { return network.drive() && missing().empty(); }

    ThreadNetwork& network;
    PostOffice::Ends ends;
  };

  static void deliver(Tag tag, PostOffice::Ends& sends, PostOffice::Ends& receives) {
    for (; !sends.empty() && !receives.empty(); sends.pop_front(), receives.pop_front()) {
      PostOffice::End& from = *sends.front();
      PostOffice::End& to = *receives.front();
      if (from.dropped) return;
      from.done = to.done = true;
      if (to.dropped) continue;
      const std::size_t bytes = from.transfer.bytes;
      if (tag == Tag::notice ? bytes > to.transfer.bytes : bytes != to.transfer.bytes) {
        throw std::logic_error("a message does not fit its receive");
      }
      std::copy_n(from.transfer.data, bytes, const_cast<std::byte*>(to.transfer.data));
    }
  }

  std::shared_ptr<PostOffice> post_;
  int channel_;
  int rank_;
};

}  // namespace brigade::test
