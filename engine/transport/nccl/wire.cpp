// NCCL's collectives, made safe to give up on.
//
// The communicator is non-blocking, so no thread is ever held inside NCCL, and a mutex keeps calls
// apart from the abort. The host never waits for a collective, so a watchdog thread does: it aborts
// on NCCL's asynchronous errors and at the deadline. The abort frees the stream, and whatever was
// queued behind it then runs, such as an optimizer. So that it cannot take a half-finished sum for
// a gradient, each sum is followed by a kernel that turns it into NaN after an abort. And
// as the host would not learn of that before it saved the weights, the process ends instead of
// freeing a stream that something has been queued behind.
#include "transport/nccl/wire.h"

#include <pthread.h>

#include <condition_variable>
#include <deque>
#include <thread>
#include <utility>

#include "core/thread.h"
#include "device/cuda/runtime.h"
#include "kernels/cuda/launch.h"
#include "transport/staged/gpu_wire.h"

namespace brigade::nccl {
namespace {

using namespace std::chrono_literals;
using cuda::native;

constexpr auto watch_period = 20ms;
// A GPU that is merely behind its host gets this long to finish what it owes, before an abort.
constexpr auto catch_up_time = 500ms;
// Freeing a communicator goes on in the background after this long.
constexpr auto leaving_time = 5s;

class NcclWire final : public GpuWire {
 public:
  NcclWire(const Group& group, std::shared_ptr<cuda::Gpu> gpu, Library library,
           const ncclUniqueId& id)
      : GpuWire(group.members, "nccl", std::move(gpu)),
        on_broken_gradients_(group.on_broken_gradients),
        nccl_(std::move(library)),
        aborted_(std::static_pointer_cast<std::uint32_t>(gpu_->allocate_mapped(4))) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    call("start", [&] {
      return nccl_.init_rank_config(&communicator_, members_.size(), id, members_.rank, &config);
    });
    watchdog_ = start_thread<std::jthread>("watching NCCL",
                                           [this](const std::stop_token& stop) { watch(stop); });
  }

  ~NcclWire() override {
    watchdog_.request_stop();
    watchdog_.join();
    if (!gpu_->fault().is_set()) collect();
    try {
      if (communicator_ != nullptr) leave();
    } catch (const std::exception& error) {
      members_.log.debug(error.what());  // nothing is lost: the stream has drained
    }
    free_communicator();
  }

  std::string name() const override { return cat("NCCL ", nccl_.version); }

  EventPtr end(Stream stream) override {
    EventPtr post = GpuWire::end(stream);
    watch_until(post);
    return post;
  }

  bool can_sum(DType /*type*/) const override { return true; }

  // Not ncclAvg, which rounds 1/N to the data's type and rules out NVLink's switch.
  void sum(Stream stream, void* data, std::size_t count, DType type) override {
    call("allreduce", [&] {
      return nccl_.all_reduce(data, data, count, type_of(type), ncclSum, communicator_,
                              native(stream));
    });
    spoil_if_aborted(stream, data, count * size_of(type));
    watch_end_of(stream);
  }

  void all_to_all(Stream stream, const void* send, void* receive, std::size_t bytes) override {
    call("all-to-all", [&] {
      return nccl_.all_to_all(send, receive, bytes, ncclUint8, communicator_, native(stream));
    });
    watch_end_of(stream);
  }

  void all_gather(Stream stream, void* blocks, std::size_t bytes) override {
    const std::byte* mine = static_cast<std::byte*>(blocks) + members_.rank * bytes;
    call("all-gather", [&] {
      return nccl_.all_gather(mine, blocks, bytes, ncclUint8, communicator_, native(stream));
    });
    spoil_if_aborted(stream, blocks, members_.size() * bytes);
    watch_end_of(stream);
  }

  void broadcast(Stream stream, void* data, std::size_t bytes, int root) override {
    call("broadcast", [&] {
      return nccl_.broadcast(data, data, bytes, ncclUint8, root, communicator_, native(stream));
    });
    watch_end_of(stream);
  }

  void abort(std::exception_ptr error) override {
    gpu_->fault().set(std::move(error));
    const std::lock_guard lock(abort_mutex_);
    if (std::atomic_ref(*aborted_).load() != 0) return;
    const auto deadline = Clock::now() + catch_up_time;
    while (owes_results() && Clock::now() < deadline) std::this_thread::sleep_for(1ms);
    collect();
    const bool broken = owes_results();
    ops_.fail(gpu_->fault().error());
    if (broken) {
      members_.log.error(message_of(gpu_->fault().error()), "\nWork on ", name_of(gpu_->id()),
                         " is queued to read gradients that will never be complete. The process ",
                         "ends here, before it can save what that work would make of the weights.");
      on_broken_gradients_();
    }
    std::atomic_ref(*aborted_).store(1);
    free_communicator();
  }

 private:
  struct Pending {
    Header header;
    EventPtr end;
  };

  // Returns once NCCL has queued its kernel: an event recorded sooner could pass before it.
  template <class Call>
  void call(const char* what, const Call& start) {
    const cuda::Current current(gpu_->id().index);
    const auto late = [&] {
      return cat("NCCL's ", what, " on ", whereabouts(), " did not hear from every rank");
    };
    try {
      if (settled(what, start)) return;
      wait_until([&] { return settled(what, [&] { return state(); }); }, late, members_.wait_policy,
                 gpu_->fault());
    } catch (const std::exception&) {
      abort(std::current_exception());
      throw;
    }
  }

  // Makes one call to NCCL. False means that it goes on in the background.
  template <class Call>
  bool settled(const char* what, const Call& step) {
    const std::lock_guard lock(nccl_mutex_);
    gpu_->fault().check();
    const ncclResult_t result = step();
    if (result == ncclSuccess || result == ncclInProgress) return result == ncclSuccess;
    const std::string detail = nccl_.get_last_error(communicator_);
    const std::string message =
        cat("NCCL's ", what, " failed on ", whereabouts(), ": ", nccl_.get_error_string(result),
            detail.empty() ? "" : ": ", detail, ". NCCL_DEBUG=WARN shows more.");
    if (result == ncclRemoteError) throw PeerError(message);
    throw Error(message);
  }

  // A kernel ends once NCCL's proxy thread has its data, which a peer may still be waiting for. An
  // abort would drop that. ncclCommDestroy sends it, but may also wait for the peers to free
  // theirs.
  void leave() {
    call("finish", [&] { return nccl_.finalize(communicator_); });
    run_with_timeout<void>(
        [destroy = nccl_.destroy, communicator = std::exchange(communicator_, nullptr),
         gpu = gpu_->id().index] {
          cudaSetDevice(gpu);
          destroy(communicator);
        },
        leaving_time);
  }

  // Unlike ncclCommDestroy, this never waits for the peers to free theirs.
  void free_communicator() {
    const std::lock_guard lock(nccl_mutex_);
    const cuda::Current current(gpu_->id().index);
    if (communicator_ != nullptr) nccl_.abort(std::exchange(communicator_, nullptr));
  }

  ncclResult_t state() {
    ncclResult_t state = ncclSuccess;
    const ncclResult_t result = nccl_.get_async_error(communicator_, &state);
    return result == ncclSuccess ? state : result;
  }

  std::string whereabouts() const {
    return cat(members_.describe(members_.rank), " of group \"", members_.name, "\" (",
               name_of(gpu_->id()), ")");
  }

  void spoil_if_aborted(Stream stream, void* data, std::size_t bytes) {
    const cuda::Current current(gpu_->id().index);
    cuda::check(cuda::launch(native(stream), cuda::Spoil{aborted_.get(), data, bytes}),
                gpu_->id().index, "launch a kernel");
  }

  void watch_end_of(Stream stream) { watch_until(gpu_->record(stream)); }

  void watch_until(EventPtr end) {
    const std::lock_guard lock(pending_mutex_);
    pending_.push_back({header(), std::move(end)});
    if (pending_.size() > 1) return;
    progress_ = Clock::now();
    busy_.notify_one();
  }

  void watch(const std::stop_token& stop) {
    pthread_setname_np(pthread_self(), "brigade-nccl");
    cudaSetDevice(gpu_->id().index);
    // Otherwise its queries would break a graph that another thread is capturing.
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    cudaThreadExchangeStreamCaptureMode(&mode);
    try {
      while (rest(stop)) inspect();
    } catch (const std::exception& error) {
      // The program may be waiting for its GPU, or may never call again, so say it here too.
      if (!gpu_->fault().is_set() && !owes_results()) {
        members_.log.warning(error.what(), "\nIts gradients are now NaN.");
      }
      abort(std::current_exception());
    }
  }

  // Sleeps until there is work to watch, and then for one period. False means stop.
  bool rest(const std::stop_token& stop) {
    std::unique_lock lock(pending_mutex_);
    busy_.wait(lock, stop, [&] { return !pending_.empty(); });
    busy_.wait_for(lock, stop, watch_period, [] { return false; });
    return !stop.stop_requested();
  }

  void inspect() {
    try {
      settled("collective", [&] { return state(); });
    } catch (const PeerError& error) {
      if (gpu_->fault().is_set()) throw;
      throw PeerError(error.what() + members_.wait_policy.explanation());
    }
    std::unique_lock lock(pending_mutex_);
    for (; !pending_.empty() && pending_.front().end->done(); pending_.pop_front()) {
      progress_ = std::max(progress_, Clock::now());
    }
    // As a round closes the hosts meet, and if a rank is missing their error can name it. So they
    // get a whole timeout for that, before this one runs out.
    progress_ = std::max(progress_, ops_.last_taken() + members_.wait_policy.timeout / 4);
    const auto now = Clock::now();
    const auto gap = now - std::max(std::exchange(inspected_, now), progress_);
    progress_ += std::max(gap, longest_gap) - longest_gap;
    const bool late = !pending_.empty() && now - progress_ >= members_.wait_policy.timeout;
    const Header header = late ? pending_.front().header : Header{};
    lock.unlock();
    collect();
    ops_.log.check_neighbours();
    if (!late) return;
    throw TimeoutError(cat(describe_timeout(members_, header, {}), " on its GPU within ",
                           describe_seconds(members_.wait_policy.timeout),
                           ". If that is healthy, raise the timeout (BRIGADE_TIMEOUT).",
                           members_.wait_policy.explanation()));
  }

  const std::function<void()> on_broken_gradients_;

  const Library nccl_;
  const std::shared_ptr<std::uint32_t> aborted_;  // kernels read it
  std::mutex abort_mutex_;

  std::mutex nccl_mutex_;
  ncclComm_t communicator_ = nullptr;  // null after the abort, which sets the fault first

  std::mutex pending_mutex_;
  std::condition_variable_any busy_;
  std::deque<Pending> pending_;
  Clock::time_point progress_;  // the oldest pending collective's deadline counts from here
  Clock::time_point inspected_;

  std::jthread watchdog_;
};

}  // namespace

std::unique_ptr<Wire> make_wire(const Group& group, std::shared_ptr<cuda::Gpu> gpu, Library library,
                                const ncclUniqueId& id) {
  return std::make_unique<NcclWire>(group, std::move(gpu), std::move(library), id);
}

}  // namespace brigade::nccl
