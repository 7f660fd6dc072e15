#include "torch/store.h"

#include <brigade/error.h>

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <utility>

#include "core/rendezvous.h"
#include "core/system.h"
#include "transport/group.h"

namespace brigade {
namespace {

class StoreAdapter final : public Store {
 public:
  explicit StoreAdapter(TorchStore store) : store_(std::move(store)) {}

  void set(const std::string& key, const std::string& value) override {
    reach([&] { store_->set(key, value); });
  }

  std::optional<std::string> get(const std::string& key) override {
    std::optional<std::string> value;
    reach([&] {
      if (store_->check({key})) value = store_->get_to_str(key);
    });
    return value;
  }

 private:
  template <class Call>
  static void reach(const Call& call) {
    try {
      call();
    } catch (const c10::Error& error) {
      throw PeerError(cat("the job's store failed: ", error.what_without_backtrace()));
    }
  }

  TorchStore store_;
};

// Each rank asks with a random token, and rank 0 answers under that token with its own, so no old
// answer can be taken for the new one. Rank 0 may read an old question, and therefore answers
// whatever it finds until the rank confirms. Counting restarts would not do: torchrun's count
// differs between hosts once one has restarted only because another asked to join.
std::string agree_on_token(Store& store, const Membership& members) {
  const auto question = [](int rank) { return cat("brigade/question/", rank); };
  const auto answer = [](const std::string& token) { return cat("brigade/", token, "/answer"); };
  const auto receipt = [](const std::string& token, int rank) {
    return cat("brigade/", token, "/receipt/", rank);
  };

  std::string token = random_token();
  std::vector<int> missing{0};
  const auto lateness = [&] { return describe_absence(members, missing); };
  Fault fault;
  if (members.rank != 0) {
    store.set(question(members.rank), token);
    std::optional<std::string> agreed;
    wait_until([&] { return (agreed = store.get(answer(token))).has_value(); }, lateness,
               members.meeting_patience(), fault);
    store.set(receipt(*agreed, members.rank), "here");
    return *agreed;
  }

  missing = first_ranks(members.size());
  missing.erase(missing.begin());
  std::vector<std::string> answered(members.size());
  const auto confirmed = [&](int rank) {
    // The question comes first: one that is read after the receipt belongs to the next meeting.
    const auto asked = store.get(question(rank));
    if (store.get(receipt(token, rank))) return true;
    if (asked && std::exchange(answered[rank], *asked) != *asked) store.set(answer(*asked), token);
    return false;
  };
  const auto all_confirmed = [&] {
    std::erase_if(missing, confirmed);
    return missing.empty();
  };
  wait_until(all_confirmed, lateness, members.meeting_patience(), fault);
  return token;
}

}  // namespace

TorchStore fresh_store(const TorchStore& store, const Membership& members) {
  StoreAdapter adapter(store);
  return c10::make_intrusive<c10d::PrefixStore>(agree_on_token(adapter, members), store);
}

std::shared_ptr<Store> adapt_store(TorchStore store) {
  return std::make_shared<StoreAdapter>(std::move(store));
}

}  // namespace brigade
