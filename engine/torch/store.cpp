#include "torch/store.h"

#include <brigade/error.h>

#include <mutex>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <utility>

#include "core/token.h"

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

}  // namespace

TorchStore fresh_store(const TorchStore& store, Membership& members) {
  return c10::make_intrusive<c10d::PrefixStore>(agree_on_token(adapt_store(store), members), store);
}

std::shared_ptr<Store> adapt_store(TorchStore store) {
  return std::make_shared<StoreAdapter>(std::move(store), true);
}

std::shared_ptr<Store> own_connection(TorchStore store) {
  return std::make_shared<StoreAdapter>(std::move(store), false);
}

}  // namespace brigade
