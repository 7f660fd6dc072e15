#include "torch/gloo.h"

#include <ATen/ATen.h>
#include <brigade/error.h>
#include <pthread.h>

#include <condition_variable>
#include <limits>
#include <mutex>
#include <thread>
#include <tuple>
#include <utility>

#include "core/thread.h"
#include "torch/gil.h"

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
    added_.notify_one();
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
      added_.wait(lock, [&] { return closing_ || !works_.empty(); });
    }
  }

  std::mutex mutex_;
  std::condition_variable added_;
  std::condition_variable closed_;
  std::vector<c10d::Work*> works_;
  bool closing_ = false;
  std::thread thread_;
};

class Gloo::FollowingMessage final : public Request {
 public:
  FollowingMessage(const Gloo& gloo, c10::intrusive_ptr<c10d::Work> work)
      : gloo_(gloo), work_(std::move(work)) {
    gloo_.alarm_->add(work_.get());
  }
  ~FollowingMessage() override { gloo_.alarm_->remove(work_.get()); }

  bool done() override {
    try {
      return work_->wait(gloo_timeout);
    } catch (const std::exception& error) {
      throw gloo_.failure(error.what());
    }
  }
  bool sleep(Clock::duration /*limit*/) override { return true; }

 private:
  const Gloo& gloo_;
  c10::intrusive_ptr<c10d::Work> work_;
};

Gloo::Gloo(const TorchStore& store, Membership members)
    : place_(cat(members.describe(members.rank), " of group \"", members.name, "\"")),
      alarm_(std::make_unique<Alarm>()) {
  const WithoutGil released;
  const auto own_store = fresh_store(store, members);
  connection_ = members.while_meeting([&] { return connect_gloo(own_store, members); });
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
  wait_policy_ = members.wait_policy;
}

Gloo::~Gloo() { leave(); }

void Gloo::leave() {
  const WithoutGil released;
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

std::unique_ptr<Request> Gloo::follow_message(c10::intrusive_ptr<c10d::Work> work) const {
  return std::make_unique<FollowingMessage>(*this, std::move(work));
}

PeerError Gloo::failure(const std::string& cause) const {
  return PeerError(cat(place_, " failed in Gloo: ", cause, wait_policy_.explanation()));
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

namespace {

class GlooNetwork final : public Network {
 public:
  GlooNetwork(const TorchStore& store, const Membership& members)
      : gloo_(store, members), rank_(members.rank), size_(members.size()) {}

  const char* name() const override { return "gloo"; }
  bool can_sum(DType /*type*/) const override { return true; }

  std::unique_ptr<Request> sum(void* data, std::size_t count, DType type) override {
    constexpr std::array types{at::kFloat, at::kDouble, at::kHalf, at::kBFloat16};
    std::vector tensors{borrow(data, count, types.at(static_cast<std::size_t>(type)))};
    return gloo_.follow(gloo_->allreduce(tensors));
  }

  std::unique_ptr<Request> all_to_all(const void* send, void* receive, std::size_t bytes) override {
    auto input = borrow(const_cast<void*>(send), bytes * size_);
    auto output = borrow(receive, bytes * size_);
    std::vector<std::int64_t> even;
    return gloo_.follow(gloo_->alltoall_base(output, input, even, even));
  }

  std::unique_ptr<Request> all_gather(void* blocks, std::size_t bytes) override {
    auto input = borrow(static_cast<std::byte*>(blocks) + bytes * rank_, bytes);
    auto output = borrow(blocks, bytes * size_);
    return gloo_.follow(gloo_->_allgather_base(output, input));
  }

  std::unique_ptr<Request> broadcast(void* data, std::size_t bytes, int root) override {
    std::vector tensors{borrow(data, bytes)};
    return gloo_.follow(gloo_->broadcast(tensors, {.rootRank = root}));
  }

 private:
  static at::Tensor borrow(void* data, std::size_t count, at::ScalarType type = at::kByte) {
    const c10::InferenceMode ordinary(false);  // Gloo's threads write it
    return at::from_blob(data, {static_cast<std::int64_t>(count)}, at::dtype(type));
  }

  Gloo gloo_;
  int rank_;
  int size_;
};

}  // namespace

std::unique_ptr<Network> open_gloo_network(const TorchStore& store, const Membership& members) {
  return std::make_unique<GlooNetwork>(store, members);
}

}  // namespace brigade
