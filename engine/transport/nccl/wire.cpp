#include "transport/nccl/wire.h"

#include <pthread.h>

#include <utility>

#include "core/thread.h"
#include "device/cuda/runtime.h"
#include "kernels/cuda/launch.h"

namespace brigade::nccl {
namespace {

using namespace std::chrono_literals;
using cuda::native;

constexpr auto watch_period = 20ms;
// A GPU that is merely behind its host gets this long to finish what it owes, before an abort.
constexpr auto catch_up_time = 500ms;

}  // namespace

NcclWire::NcclWire(const Group& group, std::shared_ptr<cuda::Gpu> gpu, const Library& library)
    : GpuWire(group, "nccl", std::move(gpu)),
      name_(cat("NCCL ", library.version)),
      generation_(group.generation),
      on_broken_gradients_(group.on_broken_gradients),
      aborted_(std::static_pointer_cast<std::uint32_t>(gpu_->allocate_mapped(4))),
      communicator_(library, gpu_,
                    members_.wait_policy.checking([this] { ops_.log.check_neighbours(); }),
                    cat(members_.describe(members_.rank), " of group \"", members_.name, "\" (",
                        name_of(gpu_->id()), ")")),
      watchdog_(start_thread<std::jthread>("watching NCCL",
                                           [this](const std::stop_token& stop) { watch(stop); })) {}

NcclWire::~NcclWire() {
  watchdog_.request_stop();
  watchdog_.join();
  if (!gpu_->fault().is_set()) collect();
}

// As an operation of the trace, so that its wait can tell if a neighbour has given up.
void NcclWire::connect(const Group& group, const ncclUniqueId& id) {
  const Op op = ops_.queue({OpKind::barrier, 0, "NCCL's start"});
  ops_.log.start(op.ticket);
  communicator_.start(group, id);
  ops_.log.complete(op.ticket);
}

EventPtr NcclWire::end(Stream stream) {
  EventPtr post = GpuWire::end(stream);
  watch_until(post);
  return post;
}

void NcclWire::move(Stream stream, const Arrays& arrays) {
  try {
    queue(stream, arrays);
  } catch (const std::exception&) {
    abort(std::current_exception());
    throw;
  }
  watch_until(gpu_->record(stream));
}

void NcclWire::queue(Stream stream, const Arrays& arrays) {
  const void* input = arrays.inputs.front();
  void* output = arrays.outputs.front();
  const std::size_t count = arrays.count;
  const int root = arrays.root;
  switch (arrays.pattern) {
    case Pattern::allreduce: {
      const ncclDataType_t type = type_of(arrays.kernel.type);
      const ncclRedOp_t op = operator_of(arrays.kernel.op);
      const int variant = static_cast<int>(op) * ncclNumTypes + type;
      communicator_.call({"allreduce", count, variant}, [=](const Library& nccl, ncclComm_t& to) {
        return nccl.all_reduce(input, output, count, type, op, to, native(stream));
      });
      return spoil_if_aborted(stream, output, count * arrays.kernel.element_bytes);
    }
    case Pattern::all_gather:
      communicator_.call({"all-gather", count, 0}, [=](const Library& nccl, ncclComm_t& to) {
        return nccl.all_gather(input, output, count, ncclUint8, to, native(stream));
      });
      return spoil_if_aborted(stream, output, members_.size() * count);
    case Pattern::broadcast:
      return communicator_.call(
          {"broadcast", count, root}, [=](const Library& nccl, ncclComm_t& to) {
            return nccl.broadcast(input, output, count, ncclUint8, root, to, native(stream));
          });
    case Pattern::all_to_all:
      return communicator_.call({"all-to-all", count, 0}, [=](const Library& nccl, ncclComm_t& to) {
        return nccl.all_to_all(input, output, count, ncclUint8, to, native(stream));
      });
    case Pattern::reduce_scatter:
      throw Error("brigade's own NCCL communicators make no reduce-scatter.");
  }
}

void NcclWire::abort(std::exception_ptr error) {
  gpu_->fault().set(std::move(error));
  const std::lock_guard lock(abort_mutex_);
  if (std::atomic_ref(*aborted_).load() != 0) return;
  const auto deadline = Clock::now() + catch_up_time;
  while (owes_results() && Clock::now() < deadline) std::this_thread::sleep_for(1ms);
  collect();
  const bool broken = owes_results() && !generation_->restores_weights;
  ops_.fail(gpu_->fault().error());
  if (broken) {
    members_.log.error(message_of(gpu_->fault().error()), "\nWork on ", name_of(gpu_->id()),
                       " is queued to read gradients that will never be complete. The process ",
                       "ends here, before it can save what that work would make of the weights.");
    on_broken_gradients_();
  }
  std::atomic_ref(*aborted_).store(1);
  if (communicator_.abort(has_unfinished())) return;
  members_.log.error(message_of(gpu_->fault().error()),
                     "\nA thread is held inside NCCL, and cannot ",
                     "be told. The process ends here.");
  on_broken_gradients_();
}

void NcclWire::spoil_if_aborted(Stream stream, void* data, std::size_t bytes) {
  const cuda::Current current(gpu_->id().index);
  cuda::check(cuda::launch(native(stream), cuda::Spoil{aborted_.get(), data, bytes}),
              gpu_->id().index, "launch a kernel");
}

void NcclWire::watch_until(EventPtr end) {
  const std::lock_guard lock(pending_mutex_);
  pending_.push_back({header(), std::move(end)});
  if (pending_.size() > 1) return;
  progress_ = Clock::now();
  busy_.notify_one();
}

bool NcclWire::has_unfinished() {
  const std::lock_guard lock(pending_mutex_);
  return !pending_.empty();
}

void NcclWire::watch(const std::stop_token& stop) {
  pthread_setname_np(pthread_self(), "brigade-nccl");
  const cuda::Current current(gpu_->id().index);
  // Otherwise its queries would break a graph that another thread is capturing.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  try {
    while (rest(stop)) inspect();
  } catch (const std::exception& error) {
    // The program may be waiting for its GPU, or may never call again, so say it here too.
    if (!gpu_->fault().is_set() && (generation_->restores_weights || !owes_results())) {
      members_.log.warning(error.what(), "\nIts gradients are now NaN.");
    }
    abort(std::current_exception());
  }
}

// Sleeps until there is work to watch, and then for one period. False means stop.
bool NcclWire::rest(const std::stop_token& stop) {
  std::unique_lock lock(pending_mutex_);
  busy_.wait(lock, stop, [&] { return !pending_.empty(); });
  busy_.wait_for(lock, stop, watch_period, [] { return false; });
  return !stop.stop_requested();
}

void NcclWire::inspect() {
  try {
    communicator_.check();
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
  progress_ = std::max(progress_, ops_.last_taken() + members_.wait_policy.timeout.now() / 4);
  const auto now = Clock::now();
  const auto gap = now - std::max(std::exchange(inspected_, now), progress_);
  progress_ += std::max(gap, longest_gap) - longest_gap;
  const bool late = !pending_.empty() && now - progress_ >= members_.wait_policy.timeout.now();
  const Header header = late ? pending_.front().header : Header{};
  lock.unlock();
  collect();
  ops_.log.check_neighbours();
  if (!late) return;
  throw members_.wait_policy.timed_out(describe_timeout(members_, header, {}) + " on its GPU");
}

}  // namespace brigade::nccl
