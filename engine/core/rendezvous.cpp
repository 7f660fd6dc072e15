#include "core/rendezvous.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/token.h"

namespace brigade {
namespace {

class StoreRendezvous final : public Rendezvous {
 public:
  StoreRendezvous(std::shared_ptr<Store> store, Membership members)
      : store_(std::move(store)), members_(std::move(members)) {}

  std::string consult(const std::string& mine, const Decide& decide) override {
    if (token_.empty()) token_ = agree_on_token(store_, members_);
    ++meeting_;
    return members_.while_meeting([&] {
      store_->set(key(members_.rank), mine);
      if (members_.rank != 0) return fetch(key(cat("for ", members_.rank)));

      const auto answers = decide(collect());
      for (int rank = 1; rank < members_.size(); ++rank) {
        store_->set(key(cat("for ", rank)), answers.at(rank));
      }
      return answers.at(0);
    });
  }

 private:
  std::vector<std::string> collect() {
    std::vector<std::string> all(members_.size());
    for (int rank = 0; rank < members_.size(); ++rank) all[rank] = fetch(key(rank));
    return all;
  }

  template <class Name>
  std::string key(const Name& name) const {
    return cat("brigade/", token_, "/", meeting_, "/", name);
  }

  std::string fetch(const std::string& key) {
    std::optional<std::string> value;
    wait_until([&] { return (value = store_->get(key)).has_value(); },
               [&] { return timeout_message(); }, members_.meeting_policy(), fault_);
    return *value;
  }

  std::string timeout_message() {
    std::vector<int> missing = lacking_token(*store_, members_, token_);
    if (!missing.empty()) return describe_absence(members_, missing);
    for (int rank = 0; rank < members_.size(); ++rank) {
      if (!store_->get(key(rank))) missing.push_back(rank);
    }
    if (missing.empty()) missing.push_back(0);  // everyone came, but rank 0 has not said so
    return describe_absence(members_, missing);
  }

  std::shared_ptr<Store> store_;
  Membership members_;
  Fault fault_;
  std::string token_;
  std::uint64_t meeting_ = 0;
};

}  // namespace

std::vector<std::string> Rendezvous::all_gather(const std::string& mine) {
  return split_fields(
      consult(mine, [](auto texts) { return std::vector(texts.size(), join_fields(texts)); }));
}

std::vector<std::string> all_gather_texts(const Membership& members, const std::string& mine,
                                          std::string& blocks,
                                          const std::function<void(std::size_t)>& all_gather) {
  const auto gather = [&](const void* own, std::size_t bytes, std::size_t block) {
    blocks.assign(block * members.size(), '\0');
    std::memcpy(blocks.data() + block * members.rank, own, bytes);
    all_gather(block);
  };
  std::vector<std::uint64_t> sizes(members.size(), mine.size());
  gather(sizes.data(), sizeof sizes[0], sizeof sizes[0]);
  std::memcpy(sizes.data(), blocks.data(), blocks.size());
  const std::size_t block = std::ranges::max(sizes);
  gather(mine.data(), mine.size(), block);
  std::vector<std::string> all;
  for (const std::size_t size : sizes) all.push_back(blocks.substr(all.size() * block, size));
  return all;
}

std::string describe_absence(const Membership& members, std::span<const int> missing) {
  return members.describe_set_up(
      cat(missing.empty() ? "some rank" : members.describe(missing), " did not arrive"));
}

std::unique_ptr<Rendezvous> store_rendezvous(std::shared_ptr<Store> store, Membership members) {
  return std::make_unique<StoreRendezvous>(std::move(store), std::move(members));
}

}  // namespace brigade
