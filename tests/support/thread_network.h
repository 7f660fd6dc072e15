// A Network between threads, so that the staged transport can run under the sanitizers.
#pragma once

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <tuple>

#include "transport/network.h"

namespace brigade::test {

// Keeps what each rank put into each operation.
struct PostOffice {
  using Key = std::tuple<int, int, int>;  // channel, operation, rank
  std::mutex mutex;
  std::map<Key, std::vector<std::byte>> parcels;
  std::size_t bytes = 0;  // of them all
};

class ThreadNetwork final : public Network {
 public:
  ThreadNetwork(std::shared_ptr<PostOffice> post, int channel, int rank, int size)
      : post_(std::move(post)), channel_(channel), rank_(rank), size_(size) {}

  const char* name() const override { return "threads"; }
  bool can_sum(DType type) const override { return type == DType::fp32; }

  std::unique_ptr<Request> sum(void* data, std::size_t count, DType /*type*/) override {
    return share(data, count * sizeof(float), [=](int from, const std::byte* parcel) {
      auto* total = static_cast<float*>(data);
      const auto* part = reinterpret_cast<const float*>(parcel);
      for (std::size_t i = 0; i < count; ++i) total[i] = from == 0 ? part[i] : total[i] + part[i];
    });
  }

  std::unique_ptr<Request> all_to_all(const void* send, void* receive, std::size_t bytes) override {
    return share(send, bytes * size_, [=, this](int from, const std::byte* parcel) {
      std::copy_n(parcel + rank_ * bytes, bytes, static_cast<std::byte*>(receive) + from * bytes);
    });
  }

  std::unique_ptr<Request> all_gather(void* blocks, std::size_t bytes) override {
    auto* all = static_cast<std::byte*>(blocks);
    return share(all + rank_ * bytes, bytes, [=](int from, const std::byte* parcel) {
      std::copy_n(parcel, bytes, all + from * bytes);
    });
  }

  std::unique_ptr<Request> broadcast(void* data, std::size_t bytes, int root) override {
    return share(data, bytes, [=](int from, const std::byte* parcel) {
      if (from == root) std::copy_n(parcel, bytes, static_cast<std::byte*>(data));
    });
  }

 private:
  using Take = std::function<void(int from, const std::byte* parcel)>;

  struct Delivery final : Request {
    Delivery(ThreadNetwork& network, Take take)
        : network(network), operation(network.operations_++), take(std::move(take)) {}

    std::vector<int> missing() override {
      const std::lock_guard lock(network.post_->mutex);
      std::vector<int> ranks;
      for (int from = 0; from < network.size_; ++from) {
        if (!network.post_->parcels.contains(key(from))) ranks.push_back(from);
      }
      return ranks;
    }
    bool done() override {
      if (!missing().empty()) return false;
      const std::lock_guard lock(network.post_->mutex);
      for (int from = 0; from < network.size_; ++from) {
        take(from, network.post_->parcels[key(from)].data());
      }
      return true;
    }
    PostOffice::Key key(int from) const { return {network.channel_, operation, from}; }

    ThreadNetwork& network;
    int operation;
    Take take;
  };

  std::unique_ptr<Request> share(const void* data, std::size_t bytes, Take take) {
    auto delivery = std::make_unique<Delivery>(*this, std::move(take));
    const auto* first = static_cast<const std::byte*>(data);
    const std::lock_guard lock(post_->mutex);
    post_->parcels[delivery->key(rank_)].assign(first, first + bytes);
    post_->bytes += bytes;
    return delivery;
  }

  std::shared_ptr<PostOffice> post_;
  int channel_;
  int rank_;
  int size_;
  int operations_ = 0;
};

}  // namespace brigade::test
