#include "optimizer/gpu_arena.h"

#include <pthread.h>

#include <algorithm>
#include <bit>
#include <utility>

#include "core/thread.h"
#include "device/cuda/runtime.h"

namespace brigade::optimizer {

GpuArena::GpuArena(Membership members, Views views, std::shared_ptr<cuda::Gpu> gpu,
                   std::size_t bytes)
    : Arena(std::move(members), std::move(views), bytes),
      gpu_(std::move(gpu)),
      memory_(gpu_->allocate(bytes)),
      copier_(*gpu_, std::min<std::size_t>(bytes, 4 << 20)) {
  if (members_.size() == 1) return;
  server_ = start_thread<std::jthread>("serving an optimizer's state",
                                       [this](const std::stop_token& stop) { serve(stop); });
}

GpuArena::~GpuArena() {
  server_.request_stop();
  header(rank()).request.wake();
}

void GpuArena::download(ByteRange range, void* values) {
  const std::lock_guard lock(mutex_);
  if (updated_) updated_->synchronize();
  copier_.download(values, own() + range.offset, range.size);
}

void GpuArena::write(ByteRange range, const void* values) {
  const std::lock_guard lock(mutex_);
  if (updated_) updated_->synchronize();
  copier_.upload(own() + range.offset, values, range.size);
}

void GpuArena::end_update(Stream stream) {
  const std::lock_guard lock(mutex_);
  updated_ = gpu_->record(stream);
  ++updates_;
  header(rank()).request.wake();  // a faster peer may have asked already
}

void GpuArena::leave_copy() {
  const std::lock_guard lock(mutex_);
  Header& mine = header(rank());
  if (members_.size() == 1 || mine.copied == updates_ || mine.begun != updates_) return;
  download({0, bytes_}, block(rank()));
  mine.copied = updates_.load();
}

void GpuArena::show() {
  const std::lock_guard lock(mutex_);
  Header& mine = header(rank());
  if (mine.shown == updates_) return;
  if (updated_) updated_->synchronize();
  const auto address = cuda::share(gpu_->id().index, own());
  if (!address) return;
  mine.address = std::bit_cast<decltype(mine.address)>(*address);
  mine.shown = updates_.load();
}

bool GpuArena::read_directly(int rank, ByteRange range, void* values) {
  const Header& theirs = header(rank);
  if (theirs.shown < updates_) return false;
  const auto block =
      cuda::open_shared(gpu_->id().index, std::bit_cast<cuda::SharedAddress>(theirs.address));
  if (!block) return false;
  const std::lock_guard lock(mutex_);
  copier_.download(values, block.get() + range.offset, range.size);
  return true;
}

void GpuArena::serve(const std::stop_token& stop) {
  pthread_setname_np(pthread_self(), "brigade-state");
  Header& mine = header(rank());
  mine.owner.arrive();
  try {
    while (true) {
      const auto prepared = mine.request.prepare();
      if (stop.stop_requested()) break;
      if (mine.wanted == updates_) {
        show();
        leave_copy();
      }
      mine.request.sleep(prepared, std::chrono::seconds(1));
    }
    leave_copy();
  } catch (const std::exception& error) {
    mine.owner.end(shm::PeerStatus::failed, error.what());
  }
  mine.owner.depart();
}

void GpuArena::fetch(int rank, ByteRange range, void* values) {
  if (rank == this->rank()) return download(range, values);
  // All are asked at once, so that they copy side by side.
  for (int peer = 0; peer < members_.size(); ++peer) {
    if (peer == this->rank() || header(peer).copied >= updates_) continue;
    header(peer).wanted = updates_.load();
    header(peer).request.wake();
  }
  Header& theirs = header(rank);
  const std::string need =
      cat(members_.describe(members_.rank), " needs the optimizer's state from the GPU of ",
          members_.describe(rank));
  const auto has_come = [&] {
    const shm::PeerStatus status = theirs.owner.status();
    if (theirs.copied >= updates_) return true;
    if (status <= shm::PeerStatus::present) return false;
    throw PeerError(cat(need, ", which has ended without leaving a copy. ", theirs.owner.reason()));
  };
  using namespace std::chrono_literals;
  auto next_try = Clock::now() + (stalled_ == updates_ ? 0s : 2s);
  const auto is_read = [&] {
    if (has_come()) return true;
    if (Clock::now() < next_try) return false;
    next_try = Clock::now() + 1s;
    stalled_ = updates_;
    return read_directly(rank, range, values);
  };
  Fault fault;
  wait_until(
      is_read, [&] { return need + ", which did not answer"; }, members_.wait_policy, fault);
  // A peer frees its block only once it has left a copy, so without one the direct read was sound.
  if (has_come()) Arena::fetch(rank, range, values);
}

}  // namespace brigade::optimizer
