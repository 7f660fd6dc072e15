#include "torch/store.h"

#include <brigade/error.h>

#include <mutex>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <utility>

#include "core/thread.h"
#include "core/token.h"
#include "torch/gil.h"

namespace brigade {
namespace {

class StoreAdapter final : public Store {
 public:
  StoreAdapter(TorchStore store, bool shared) : store_(std::move(store)), shared_(shared) {}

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
  void reach(const Call& call) {
    if (!shared_) std::call_once(cloned_, [&] { clone(); });
    try {
      call();
    } catch (const c10::Error& error) {
      throw PeerError(cat("the job's store failed. Its server (rank 0, or the launcher) is dead ",
                          "or cut off: ", error.what_without_backtrace()));
    }
  }

  void clone() {
    try {
      store_ = store_->clone();
    } catch (const std::exception&) {  // a store written in Python need not have clone()
    }
  }

  TorchStore store_;
  const bool shared_;
  std::once_flag cloned_;
};

// A call to torch's stores cannot be interrupted, and may never return: FileStore spins for good on
// a record that a dying rank has half written. So each call runs on a thread that can be left
// behind.
class GuardedStore final : public Store {
 public:
  GuardedStore(std::shared_ptr<Store> store, Membership members)
      : store_(std::move(store)), members_(std::move(members)) {}

  void set(const std::string& key, const std::string& value) override {
    await<void>([=, store = store_] { store->set(key, value); });
  }
  std::optional<std::string> get(const std::string& key) override {
    return await<std::optional<std::string>>([=, store = store_] { return store->get(key); });
  }

 private:
  template <class Result>
  Result await(std::function<Result()> call) {
    fault_.check();
    const WithoutGil released;
    auto result = run_with_timeout(std::move(call), std::chrono::milliseconds(50));
    if (is_ready(result)) return result.get();
    wait_until([&] { return is_ready(result); },
               [&] { return members_.describe_set_up("the job's store did not answer"); },
               members_.meeting_policy(), fault_);
    return result.get();
  }

  const std::shared_ptr<Store> store_;
  const Membership members_;
  Fault fault_;
};

}  // namespace

TorchStore fresh_store(const TorchStore& store, Membership& members) {
  const auto token = agree_on_token(adapt_store(store, members), members);
  return c10::make_intrusive<c10d::PrefixStore>(token, store);
}

std::shared_ptr<Store> adapt_store(TorchStore store, Membership members) {
  return std::make_shared<GuardedStore>(std::make_shared<StoreAdapter>(std::move(store), true),
                                        std::move(members));
}

std::shared_ptr<Store> own_connection(TorchStore store) {
  return std::make_shared<StoreAdapter>(std::move(store), false);
}

}  // namespace brigade
