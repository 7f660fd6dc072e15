#include "transport/nccl/communicator.h"

#include <utility>

#include "core/thread.h"
#include "device/cuda/runtime.h"

namespace brigade::nccl {
namespace {

using namespace std::chrono_literals;

// Freeing a communicator goes on in the background after this long.
constexpr std::chrono::milliseconds leaving_time = 5s;

ncclConfig_t config_of(const NcclSettings& settings) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  const std::map<std::string, int*> fields{{"cga_cluster_size", &config.cgaClusterSize},
                                           {"min_ctas", &config.minCTAs},
                                           {"max_ctas", &config.maxCTAs},
                                           {"traffic_class", &config.trafficClass},
                                           {"collnet_enable", &config.collnetEnable},
                                           {"cta_policy", &config.CTAPolicy},
                                           {"nvls_ctas", &config.nvlsCTAs}};
  for (const auto& [name, value] : settings.numbers) *fields.at(name) = value;
  if (!settings.net_name.empty()) config.netName = settings.net_name.c_str();
  config.blocking = 1;
  return config;
}

}  // namespace

// Each thread that is inside NCCL holds it, so the communicator is never freed under one.
struct Communicator::Handle {
  // A kernel ends once NCCL's proxy thread has its data, which a peer may still be waiting for. A
  // destroy sends that, and an abort drops it. Either may wait for the host's other ranks.
  ~Handle() {
    if (communicator == nullptr) return;
    finish_within(patience, [free = gpu->fault().is_set() ? nccl.abort : nccl.destroy,
                             communicator = communicator, index = gpu->id().index] {
      const cuda::Current current(index);
      free(communicator);
    });
  }

  ncclResult_t run(const Call& call) {
    const std::lock_guard lock(mutex);
    const cuda::Current current(gpu->id().index);
    gpu->fault().check();
    return call(nccl, communicator);
  }

  const Library nccl;
  const std::shared_ptr<cuda::Gpu> gpu;
  const std::chrono::milliseconds patience;
  std::recursive_mutex mutex{};
  ncclComm_t communicator = nullptr;
};

namespace {

ncclResult_t state_of(const Library& nccl, ncclComm_t& communicator) {
  ncclResult_t state = ncclSuccess;
  const ncclResult_t result = nccl.get_async_error(communicator, &state);
  return result == ncclSuccess ? state : result;
}

}  // namespace

Communicator::Communicator(Library library, std::shared_ptr<cuda::Gpu> gpu, WaitPolicy wait_policy,
                           std::string where)
    : gpu_(std::move(gpu)),
      wait_policy_(std::move(wait_policy)),
      where_(std::move(where)),
      handle_(new Handle{std::move(library), gpu_,
                         std::min(leaving_time, wait_policy_.timeout.now())}) {}

void Communicator::start(const Group& group, const ncclUniqueId& id) {
  call({"start", 0, 0}, [id, settings = group.nccl_settings, size = group.members.size(),
                         rank = group.members.rank](const Library& nccl, ncclComm_t& made) {
    ncclConfig_t config = config_of(settings);
    return nccl.init_rank_config(&made, size, id, rank, &config);
  });
}

void Communicator::call(const Kind& kind, const Call& call) {
  const std::string_view what = std::get<0>(kind);
  const auto held = handle();
  const auto await = [&](const std::function<bool()>& condition) {
    const auto late = [&] {
      return cat("NCCL's ", what, " on ", where_, " did not hear from every rank");
    };
    wait_until(condition, late, wait_policy_, gpu_->fault());
  };

  ncclResult_t result{};
  if (seen_.insert(kind).second || launches_block_) {
    auto pending = run_with_timeout<ncclResult_t>(
        [call, weak = std::weak_ptr(held)] {
          const auto own = weak.lock();
          if (!own) return ncclInternalError;  // the caller has given up
          const auto pinned = own->gpu->pin();
          return own->run(call);
        },
        10ms);
    await([&] { return is_ready(pending); });
    result = pending.get();
  } else {
    const std::lock_guard inside(caller_inside_);
    result = held->run(call);
  }
  // NCCL_COMM_BLOCKING=0 overrules the configuration. An event recorded before the kernel is queued
  // could pass before it.
  if (!settled(what, result, *held))
    await([&] { return settled(what, held->run(state_of), *held); });
}

void Communicator::check() {
  const auto held = handle();
  const std::unique_lock lock(held->mutex, std::try_to_lock);
  if (lock) settled("collective", held->run(state_of), *held);
}

bool Communicator::abort(bool unfinished) {
  std::unique_lock lock(mutex_);
  auto dropped = std::move(handle_);
  lock.unlock();
  const std::weak_ptr held = dropped;
  dropped.reset();
  const auto deadline = Clock::now() + std::min(leaving_time, wait_policy_.timeout.now());
  while (!std::unique_lock(caller_inside_, std::try_to_lock) || (unfinished && !held.expired())) {
    if (Clock::now() >= deadline) return false;
    std::this_thread::sleep_for(1ms);
  }
  return true;
}

std::shared_ptr<Communicator::Handle> Communicator::handle() {
  const std::lock_guard lock(mutex_);
  gpu_->fault().check();
  return handle_;
}

// False means that the call goes on in the background.
bool Communicator::settled(std::string_view what, ncclResult_t result, Handle& handle) const {
  if (result == ncclSuccess || result == ncclInProgress) return result == ncclSuccess;
  const std::string detail = handle.nccl.get_last_error(handle.communicator);
  const std::string message =
      cat("NCCL's ", what, " failed on ", where_, ": ", handle.nccl.get_error_string(result),
          detail.empty() ? "" : ": ", detail, ". NCCL_DEBUG=WARN shows more.");
  if (result == ncclRemoteError) throw PeerError(message);
  throw Error(message);
}

}  // namespace brigade::nccl
