#include "transport/shm/helper.h"

#include <algorithm>
#include <future>
#include <random>

#include "core/forks.h"
#include "core/process.h"
#include "core/thread.h"
#include "transport/shm/pipeline.h"

namespace brigade::shm {
namespace {

struct Helpers {
  void reset_in_child() { by_rank.clear(); }  // which has none of the threads

  std::mutex mutex;
  std::map<int, std::weak_ptr<Helper>> by_rank;
};

}  // namespace

std::shared_ptr<Helper> Helper::of(int rank) {
  auto& helpers = process_wide<Helpers>();
  const std::lock_guard lock(helpers.mutex);
  auto helper = helpers.by_rank[rank].lock();
  if (!helper) helpers.by_rank[rank] = helper = owned_by_this_process(std::make_unique<Helper>());
  return helper;
}

Helper::Helper() {
  std::random_device random;
  doorbell_.id = std::uniform_int_distribution<std::uint64_t>()(random);
  std::promise<void> arrival;
  auto arrived = arrival.get_future();
  thread_ = start_thread("shared memory", [this, arrival = std::move(arrival)]() mutable {
    pthread_setname_np(pthread_self(), "brigade-shm");
    doorbell_.presence.arrive();
    arrival.set_value();
    run();
    doorbell_.presence.depart();
  });
  arrived.wait();
}

Helper::~Helper() {
  stopping_ = true;
  doorbell_.call_helper();
  doorbell_.progress.wake();
  thread_.join();
}

std::shared_ptr<std::byte> Helper::one_view(const std::shared_ptr<std::byte>& fresh) {
  const std::lock_guard lock(mutex_);
  std::erase_if(peers_, [](const auto& peer) { return peer.second.expired(); });
  const std::uint64_t id = reinterpret_cast<const Doorbell*>(fresh.get())->id;
  const auto known = peers_.try_emplace(id, fresh).first->second.lock();
  return known ? known : fresh;
}

void Helper::add(Pipeline* pipeline) {
  const std::lock_guard lock(mutex_);
  pipelines_.push_back(pipeline);
}

void Helper::remove(Pipeline* pipeline) {
  const std::lock_guard lock(mutex_);
  std::erase(pipelines_, pipeline);
}

void Helper::run() {
  while (!stopping_) {
    if (doorbell_.helper_wanted.exchange(false) || finds_neglected_task()) {
      serve();
      continue;
    }
    const auto prepared = doorbell_.helper.prepare();
    if (!doorbell_.helper_wanted.load())
      doorbell_.helper.sleep(prepared, std::chrono::milliseconds(500));
  }
}

bool Helper::finds_neglected_task() {
  const std::lock_guard lock(mutex_);
  return std::ranges::count_if(pipelines_, &Pipeline::is_neglected) > 0;
}

// Goes on until no pipeline needs it. Each pipeline keeps its own deadline, in look_for_trouble().
void Helper::serve() {
  const auto poll = [this] {
    const std::lock_guard lock(mutex_);
    Poll all = Poll::done;
    for (Pipeline* pipeline : pipelines_) {
      const Poll one = pipeline->help();
      if (one != Poll::done && all != Poll::progressed) all = one;
    }
    return all;
  };
  const auto sleep = [&](Clock::duration /*idle*/, Clock::duration limit) {
    {
      const std::lock_guard lock(mutex_);
      for (Pipeline* pipeline : pipelines_) pipeline->look_for_trouble();
    }
    const auto prepared = doorbell_.progress.prepare();
    if (poll() == Poll::idle) doorbell_.progress.sleep(prepared, limit);
  };
  Fault never;
  wait({poll, {}, sleep}, {std::chrono::years(100)}, never);
}

}  // namespace brigade::shm
