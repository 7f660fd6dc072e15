// Gloo's constructor cannot be interrupted, and waits out its timeout for a peer that has died. So
// it runs on a thread of its own, which is left behind if the wait for it fails.
#include "torch/gloo_connect.h"

#include <brigade/error.h>
#include <pybind11/chrono.h>
#include <torch/csrc/utils/pybind.h>

#include <cerrno>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "core/thread.h"
#include "torch/internals.h"
#include "transport/network.h"

namespace brigade {
namespace {

// Its waits leave the store's connection free for others, and end when the fault is set.
class PollingStore final : public c10d::PrefixStore {
 public:
  explicit PollingStore(TorchStore store) : PrefixStore("gloo", std::move(store)) {}

  void wait(const std::vector<std::string>& keys) override {
    met_peers = true;
    wait_until([&] { return check(keys); }, [] { return "Gloo did not connect"; }, {gloo_timeout},
               fault);
  }
  void wait(const std::vector<std::string>& keys, const std::chrono::milliseconds&) override {
    wait(keys);
  }
  std::vector<std::uint8_t> get(const std::string& key) override {
    wait({key});
    return PrefixStore::get(key);
  }
  using PrefixStore::set;
  void set(const std::string& key, const std::vector<std::uint8_t>& value) override {
    met_peers = true;
    PrefixStore::set(key, value);
  }
  bool hasExtendedApi() const override { return false; }

  Fault fault;
  std::atomic<bool> met_peers{false};  // an earlier failure is this rank's own
};

// torch's wheels lack Gloo's headers, so only Python can name the class.
GlooConnection construct_gloo(const TorchStore& store, int rank, int size) {
  namespace py = pybind11;
  const py::gil_scoped_acquire gil;
  try {
    const auto type = py::module_::import("torch.distributed").attr("ProcessGroupGloo");
    const auto made = type(store, rank, size, gloo_timeout);
    return {c10::intrusive_ptr<c10d::Backend>::reclaim_copy(made.cast<c10d::Backend*>()),
            static_cast<int>(py::len(made.attr("options").attr(internals::gloo_devices)))};
  } catch (const py::error_already_set& error) {
    throw std::runtime_error(py::str(error.value()));
  }
}

class Construction final : public Request {
 public:
  Construction(const TorchStore& store, const Membership& members)
      : store_(c10::make_intrusive<PollingStore>(store)),
        result_(run_with_timeout<GlooConnection>(
            [store = TorchStore(store_), rank = members.rank, size = members.size()] {
              return construct_gloo(store, rank, size);
            },
            {})) {}

  // The thread takes the GIL as it ends, which it must not do while the interpreter shuts down.
  ~Construction() override {
    if (!result_.valid()) return;
    store_->fault.set(std::make_exception_ptr(Error("the group was given up.")));
    sleep(std::chrono::milliseconds(300));
  }

  bool done() override { return is_ready(result_); }
  bool sleep(Clock::duration limit) override {
    result_.wait_for(limit);
    return true;
  }

  GlooConnection result(const Membership& members) {
    try {
      return result_.get();
    } catch (const std::exception& error) {
      const std::string cause = error.what();
      if (cause == describe_errno(EAGAIN)) throw thread_refused("Gloo", cause);
      if (!store_->met_peers) throw Error(members.describe_set_up("Gloo cannot start: " + cause));
      throw PeerError(members.describe_set_up("Gloo cannot connect: " + cause));
    }
  }

 private:
  c10::intrusive_ptr<PollingStore> store_;
  std::future<GlooConnection> result_;
};

}  // namespace

GlooConnection connect_gloo(const TorchStore& store, const Membership& members) {
  Construction construction(store, members);
  const auto timeout_message = [&](std::span<const int> /*missing*/) {
    return members.describe_set_up("Gloo did not connect it to every rank");
  };
  Fault fault;
  wait_for(construction, WaitKind::arrival, timeout_message, members.meeting_policy(), fault);
  return construction.result(members);
}

}  // namespace brigade
