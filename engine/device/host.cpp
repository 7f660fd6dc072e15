#include "device/host.h"

#include <brigade/error.h>
#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <thread>
#include <utility>

#include "core/caller.h"
#include "core/text.h"
#include "core/thread.h"
#include "kernels/cpu/kernels.h"

namespace brigade {
namespace {

// Starts the span's figures afresh.
cpu::Probe probe(const Readings& readings, std::size_t index) {
  if (!readings.table) return {};
  Statistics* into = readings.table.get() + index;
  *into = {};
  return {into, readings.eps};
}

}  // namespace

// The host's event.
class HostDevice::Mark final : public Event, public std::enable_shared_from_this<Mark> {
 public:
  explicit Mark(std::shared_ptr<State> state) : state_(std::move(state)) {}

  void pass() {
    const std::lock_guard lock(mutex_);
    passed_ = true;
    changed_.notify_all();
  }

  bool done() override {
    if (!passed_) state_->fault.check();
    return passed_;
  }

  void block(Stream consumer) override;

  void synchronize(Timeout timeout = {}) override {
    if (passed_) return;
    const Blocked blocked(!timeout);
    const auto sleep = [this](Clock::duration /*idle*/, Clock::duration limit) {
      std::unique_lock lock(mutex_);
      changed_.wait_for(lock, limit, [&] { return passed_.load(); });
    };
    wait({[this] { return passed_ ? Poll::done : Poll::idle; },
          [] { return "a host stream did not finish"; }, sleep},
         state_->wait_policy.within(timeout), state_->fault);
  }

 private:
  std::shared_ptr<State> state_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<bool> passed_{false};
};

// The host's stream.
class HostDevice::Queue {
 public:
  explicit Queue(std::shared_ptr<State> state)
      : state_(std::move(state)), thread_(start_thread("a stream", [this] { run_loop(); })) {}

  ~Queue() {
    push(nullptr);
    thread_.join();
  }

  void push(std::function<void()> work) {
    const std::lock_guard lock(mutex_);
    queue_.push_back(std::move(work));
    filled_.notify_one();
  }

 private:
  void run_loop() {
    pthread_setname_np(pthread_self(), "brigade-stream");
    while (const auto work = pop()) {
      try {
        const std::shared_lock lock(state_->working);
        if (!state_->fault.is_set()) work();
      } catch (const std::exception&) {
        state_->fault.set(std::current_exception());
      }
    }
  }

  std::function<void()> pop() {
    std::unique_lock lock(mutex_);
    filled_.wait(lock, [&] { return !queue_.empty(); });
    auto work = std::move(queue_.front());
    queue_.pop_front();
    return work;
  }

  std::shared_ptr<State> state_;
  std::mutex mutex_;
  std::condition_variable filled_;
  std::deque<std::function<void()>> queue_;
  std::thread thread_;
};

void HostDevice::Mark::block(Stream consumer) {
  if (consumer == nullptr) return synchronize();
  if (done()) return;
  static_cast<Queue*>(consumer)->push([self = shared_from_this()] { self->synchronize(); });
}

HostDevice::HostDevice(const WaitPolicy& wait_policy) : state_(std::make_shared<State>()) {
  // The work on a stream has deadlines of its own, whose errors can name the peer.
  state_->wait_policy = {std::chrono::years(100), wait_policy.interrupt};
  const auto mark = std::make_shared<Mark>(state_);
  mark->pass();
  passed_ = mark;
}

void HostDevice::halt(std::exception_ptr error) {
  state_->fault.set(std::move(error));
  const std::unique_lock lock(state_->working);
}

void HostDevice::enqueue(Stream stream, std::function<void()> work) {
  if (stream == nullptr) return work();
  static_cast<Queue*>(stream)->push(std::move(work));
}

std::shared_ptr<std::byte> HostDevice::allocate(std::size_t bytes) {
  bytes = std::max<std::size_t>(bytes, 1);
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) {
    throw Error(cat("cannot allocate ", describe_bytes(bytes), ": ", describe_errno(errno)));
  }
  madvise(data, bytes, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(data), [bytes](std::byte* start) { munmap(start, bytes); }};
}

std::shared_ptr<Statistics> HostDevice::allocate_statistics(std::size_t count) {
  const auto table = std::make_shared<std::vector<Statistics>>(count);
  return {table, table->data()};
}

std::shared_ptr<void> HostDevice::make_stream() { return std::make_shared<Queue>(state_); }

EventPtr HostDevice::record(Stream stream) {
  if (stream == nullptr) return passed_;
  auto mark = std::make_shared<Mark>(state_);
  enqueue(stream, [mark] { mark->pass(); });
  return mark;
}

void HostDevice::sum(Stream stream, SumJob job) {
  enqueue(stream, [job = std::move(job)] {
    cpu::sum({job.inputs, {&job.output, 1}, job.type, job.type, job.count, job.divisor});
  });
}

void HostDevice::measure(Stream stream, MeasureJob job) {
  enqueue(stream, [job = std::move(job)] {
    for (std::size_t index = 0; index < job.spans.size(); ++index) {
      cpu::measure(job.spans[index].source, job.type, job.spans[index].count,
                   probe(job.readings, index));
    }
  });
}

void HostDevice::derive(Stream stream, const DeriveJob& job) {
  enqueue(stream, [job] { derive_all(job); });
}

void HostDevice::copy(Stream stream, void* destination, const void* source, std::size_t bytes) {
  if (bytes > 0) enqueue(stream, [=] { std::memcpy(destination, source, bytes); });
}

void HostDevice::zero(Stream stream, void* destination, std::size_t bytes) {
  if (bytes > 0) enqueue(stream, [=] { std::memset(destination, 0, bytes); });
}

}  // namespace brigade
