#include "torch/gloo.h"

#include <ATen/ATen.h>
#include <ATen/record_function.h>
#include <brigade/error.h>
#include <pthread.h>

#include <condition_variable>
#include <limits>
#include <mutex>
#include <thread>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <tuple>
#include <utility>

#include "core/thread.h"
#include "torch/gil.h"
#include "trace/loss.h"

namespace brigade {

class Gloo::Following final : public Request {
 public:
  Following(const Gloo& gloo, c10::intrusive_ptr<c10d::Work> work)
      : gloo_(gloo), work_(std::move(work)) {
    ++*gloo.unfinished_;
    work_->getFuture()->addCallback(
        [end = end_, unfinished = gloo.unfinished_](c10::ivalue::Future&) {
          --*unfinished;
          const std::lock_guard lock(end->mutex);
          end->reached = true;
          end->news.notify_all();
        });
  }

  bool done() override {
    if (!end_->reached) return false;
    const auto future = work_->getFuture();
    if (!future->hasError()) return true;
    throw gloo_.failure(future->tryRetrieveErrorMessage());
  }

  void give_up() override { gloo_.hang_up(); }

  bool sleep(Clock::duration limit) override {
    std::unique_lock lock(end_->mutex);
    end_->news.wait_for(lock, limit, [&] { return end_->reached.load(); });
    return true;
  }

 private:
  struct End {
    std::mutex mutex;
    std::condition_variable news;
    std::atomic<bool> reached{false};
  };

  const Gloo& gloo_;
  c10::intrusive_ptr<c10d::Work> work_;
  std::shared_ptr<End> end_ = std::make_shared<End>();
};

// Wakes the threads that wait for messages now and then, so that they can look at their deadlines.
// A work's abort() does just that: its wait returns false, and may be begun again.
class Gloo::Alarm {
 public:
  ~Alarm() {
    std::unique_lock lock(mutex_);
    closing_ = true;
    lock.unlock();
    closed_.notify_all();
    added_.notify_all();
    if (thread_.joinable()) thread_.join();
  }

  void add(c10d::Work* work) {
    const std::lock_guard lock(mutex_);
    if (!thread_.joinable()) thread_ = start_thread("sends and receives", [this] { ring(); });
    works_.push_back(work);
    if (idle_) added_.notify_one();
  }

  void remove(c10d::Work* work) {
    const std::lock_guard lock(mutex_);
    std::erase(works_, work);
  }

 private:
  void ring() {
    pthread_setname_np(pthread_self(), "brigade-alarm");
    std::unique_lock lock(mutex_);
    while (!closed_.wait_for(lock, std::chrono::milliseconds(50), [&] { return closing_; })) {
      for (c10d::Work* work : works_) work->abort();
      idle_ = true;
      added_.wait(lock, [&] { return closing_ || !works_.empty(); });
      idle_ = false;
    }
  }

  std::mutex mutex_;
  std::condition_variable added_;
  std::condition_variable closed_;
  std::vector<c10d::Work*> works_;
  bool idle_ = false;
  bool closing_ = false;
  std::thread thread_;
};

class Gloo::FollowingMessage final : public Request {
 public:
  FollowingMessage(const Gloo& gloo, c10::intrusive_ptr<c10d::Work> work, std::optional<int> peer)
      : gloo_(gloo), work_(std::move(work)), peer_(peer) {
    gloo_.alarm_->add(work_.get());
  }
  ~FollowingMessage() override { gloo_.alarm_->remove(work_.get()); }

  bool done() override {
    try {
      if (work_->wait(gloo_timeout)) return true;
      check_peer();
      return false;
    } catch (const std::exception& error) {
      throw gloo_.failure(error.what(), peer_);
    }
  }
  bool sleep(Clock::duration /*limit*/) override { return true; }

 private:
  // Gloo never ends the wait for a message whose connection closed when it was half across. One
  // that had just arrived whole is given some more waits to show that.
  void check_peer() {
    constexpr int waits_between_checks = 5;
    if (!peer_ || ++waits_ % waits_between_checks != 0) return;
    if (loss_) std::rethrow_exception(loss_);
    try {
      gloo_.check_connection(*peer_);
    } catch (const std::exception&) {
      loss_ = std::current_exception();
    }
  }

  const Gloo& gloo_;
  c10::intrusive_ptr<c10d::Work> work_;
  std::optional<int> peer_;
  std::int64_t waits_ = 0;
  std::exception_ptr loss_;
};

Gloo::Gloo(const TorchStore& store, Membership members, const std::string& token,
           const Gloo* parent)
    : place_(cat(members.describe(members.rank), " of group \"", members.name, "\"")),
      alarm_(std::make_unique<Alarm>()) {
  const WithoutGil released;
  const auto own_store = token.empty()
                             ? fresh_store(store, members)
                             : TorchStore(c10::make_intrusive<c10d::PrefixStore>(token, store));
  connection_ = members.while_meeting([&] {
    return connect_gloo(own_store, members,
                        parent != nullptr ? parent->connection_ : GlooConnection());
  });
  // Rank 0 may serve the store, and must not leave with it while others are connecting.
  const auto timeout_message = [&](std::span<const int> missing) {
    return describe_absence(members, missing);
  };
  members.while_meeting([&] {
    try {
      Fault fault;
      wait_for(*follow((*this)->barrier()), WaitKind::arrival, timeout_message,
               members.meeting_policy(), fault);
    } catch (const std::exception&) {
      leave();
      throw;
    }
  });
  members_ = std::move(members);
}

Gloo::~Gloo() { leave(); }

void Gloo::leave() {
  const WithoutGil released;
  sentinels_.clear();
  if (*unfinished_ > 0) hang_up();
  for (WaitingTime waited; *unfinished_ > 0 && waited.elapsed() < std::chrono::seconds(1);) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  // Gloo's destructor would wait for whatever is left.
  if (*unfinished_ > 0) std::ignore = connection_.backend.release();
  connection_.backend.reset();
}

std::unique_ptr<Request> Gloo::follow(c10::intrusive_ptr<c10d::Work> work) const {
  return std::make_unique<Following>(*this, std::move(work));
}

std::unique_ptr<Request> Gloo::follow_message(c10::intrusive_ptr<c10d::Work> work,
                                              std::optional<int> peer) const {
  return std::make_unique<FollowingMessage>(*this, std::move(work), peer);
}

PeerError Gloo::failure(const std::string& cause, std::optional<int> peer) const {
  // A connection also fails when this rank hangs up, or when the link is cut.
  if (cause.find(" by peer") == std::string::npos) peer.reset();
  if (members_) {
    std::call_once(explained_, [&] { explanation_ = trace::explain_loss(*members_, peer); });
  }
  return PeerError(cat(place_, " failed in Gloo: ", cause, explanation_));
}

// Gloo has no call for this, but does it when a wait times out. Nobody sends with these tags.
void Gloo::hang_up() const {
  for (int device = 0; device < connection_.devices; ++device) {
    try {
      std::vector tensors{at::empty({1}, at::kByte)};
      const int tag = std::numeric_limits<int>::max() - device;
      (*this)->recvAnysource(tensors, tag)->wait(std::chrono::milliseconds(1));
    } catch (const std::exception&) {  // the timeout
    }
  }
}

c10::intrusive_ptr<c10d::Work> Gloo::sentinel(int peer) const {
  const at::DisableRecordFunctionGuard unprofiled;  // it outlives any profile
  auto& work = sentinels_[peer];
  if (!work) {
    std::vector tensors{at::empty({1}, at::kByte)};
    work = (*this)->recv(tensors, peer, first_own_tag);
  }
  return work;
}

void Gloo::watch(int peer) const {
  const std::lock_guard lock(mutex_);
  try {
    sentinel(peer);
  } catch (const std::exception&) {  // it has closed already, which the first message will show
  }
}

// After an abort(), a wait returns at once.
void Gloo::check_connection(int peer) const {
  const std::lock_guard lock(mutex_);
  const auto work = sentinel(peer);
  work->abort();
  work->wait(gloo_timeout);
}

}  // namespace brigade
