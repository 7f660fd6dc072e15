// Gloo's constructor cannot be interrupted, and waits out its timeout for a peer that has died. So
// it runs on a thread of its own, which is left behind if the wait for it fails.
#include "torch/gloo_connect.h"

#include <brigade/error.h>
#include <pybind11/chrono.h>
#include <sched.h>
#include <sys/stat.h>
#include <torch/csrc/utils/pybind.h>

#include <cerrno>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "core/environment.h"
#include "core/system.h"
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
    if (keys == found_) return;
    wait_until([&] { return check(keys); }, [] { return "Gloo did not connect"; }, {gloo_timeout},
               fault);
    found_ = keys;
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

 private:
  std::vector<std::string> found_;  // Gloo waits for a key, and then gets it
};

// Gloo's thread spins while a sender holds a connection's lock. Where cores are short it would
// preempt that very sender, and spin through its time slice. It inherits this thread's policy, so
// it is given the one under which a thread that wakes preempts nobody.
void wake_without_preempting() {
  const sched_param none{};
  if (sched_getscheduler(0) == SCHED_OTHER) sched_setscheduler(0, SCHED_BATCH, &none);
}

// torch's wheels lack Gloo's headers, so only Python can name the class.
GlooConnection construct_gloo(const TorchStore& store, int rank, int size,
                              const GlooConnection& other, bool on_loopback) {
  namespace py = pybind11;
  const py::gil_scoped_acquire gil;
  try {
    const auto type = py::module_::import("torch.distributed").attr("ProcessGroupGloo");
    const auto interfaces = environment_variable("GLOO_SOCKET_IFNAME");
    py::object settings = py::cast(gloo_timeout);
    const bool shares = other.backend && other.interfaces == interfaces;
    if (shares || on_loopback) {
      settings = type.attr(internals::gloo_options)();
      settings.attr(internals::options_timeout) = gloo_timeout;
    }
    if (on_loopback) {
      settings.attr(internals::gloo_devices) =
          py::make_tuple(type.attr("create_device")(py::arg("hostname") = "127.0.0.1"));
    } else if (shares) {
      settings.attr(internals::gloo_threads) = 1;  // a group runs one collective at a time
      settings.attr(internals::gloo_devices) =
          py::cast(other.backend).attr("options").attr(internals::gloo_devices);
    }
    const auto made = type(store, rank, size, settings);
    return {c10::intrusive_ptr<c10d::Backend>::reclaim_copy(made.cast<c10d::Backend*>()),
            static_cast<int>(py::len(made.attr("options").attr(internals::gloo_devices))),
            interfaces};
  } catch (const py::error_already_set& error) {
    throw std::runtime_error(py::str(error.value()));
  }
}

std::string arrival_key(int rank) { return cat("arrived/", rank); }

// The same for processes that have the same loopback interface.
std::string network_id() {
  struct stat network {};
  stat("/proc/thread-self/ns/net", &network);
  return cat(host_name(), " ", boot_id(), " ", network.st_ino);
}

class Construction final : public Request {
 public:
  Construction(const TorchStore& store, const Membership& members, const GlooConnection& other)
      : store_(c10::make_intrusive<PollingStore>(store)),
        result_(run_with_timeout<GlooConnection>(
            [store, polling = store_, rank = members.rank, size = members.size(), other] {
              const auto own = network_id();
              store->set(arrival_key(rank), own);
              // Ranks of one host open no port to the network, unless the user names an interface.
              bool on_loopback = !other.backend && !environment_variable("GLOO_SOCKET_IFNAME");
              polling->met_peers = true;
              for (int peer = 0; on_loopback && peer < size; ++peer) {
                wait_until([&] { return store->check({arrival_key(peer)}); },
                           [] { return "a rank did not arrive"; }, {gloo_timeout}, polling->fault);
                on_loopback = store->get_to_str(arrival_key(peer)) == own;
              }
              polling->met_peers = false;
              wake_without_preempting();
              return construct_gloo(polling, rank, size, other, on_loopback);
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

GlooConnection connect_gloo(const TorchStore& store, const Membership& members,
                            const GlooConnection& other) {
  Construction construction(store, members, other);
  const auto timeout_message = [&](std::span<const int> /*missing*/) {
    const auto guarded = adapt_store(store, members);
    std::vector<int> missing;
    for (int rank = 0; rank < members.size(); ++rank) {
      if (!guarded->get(arrival_key(rank))) missing.push_back(rank);
    }
    if (!missing.empty()) return describe_absence(members, missing);
    return members.describe_set_up("Gloo did not connect it to every rank");
  };
  Fault fault;
  wait_for(construction, WaitKind::arrival, timeout_message, members.meeting_policy(), fault);
  return construction.result(members);
}

}  // namespace brigade
