// An arena whose blocks are on GPUs. A rank's view is then only a copy of its block, which a thread
// of its own renews when a peer asks, and once more before the block is freed.
//
// A GPU's streams share a few hardware queues. So that copy can be stuck behind a collective that
// waits for the very rank that has asked, which then reads the block through its own GPU.
//
// A read throws a PeerError if that rank is gone and has left no copy.
#pragma once

#include <memory>
#include <mutex>
#include <thread>

#include "device/cuda/host_copier.h"
#include "optimizer/arena.h"

namespace brigade::optimizer {

class GpuArena final : public Arena {
 public:
  // The view of a rank that is alone needs only its Header.
  GpuArena(Membership members, Views views, std::shared_ptr<cuda::Gpu> gpu, std::size_t bytes);
  ~GpuArena() override;

  std::byte* own() const override { return memory_.get(); }
  bool is_inherited() const override { return false; }  // a forked child cannot use CUDA
  void write(ByteRange range, const void* values) override;
  void end_update(Stream stream) override;
  void leave_copy() override;

 private:
  void fetch(int rank, ByteRange range, void* values) override;
  void download(ByteRange range, void* values);
  void show();
  bool read_directly(int rank, ByteRange range, void* values);
  void serve(const std::stop_token& stop);

  const std::shared_ptr<cuda::Gpu> gpu_;
  const std::shared_ptr<std::byte> memory_;
  cuda::HostCopier copier_;
  std::recursive_mutex mutex_;  // for the copier, and the event
  EventPtr updated_;
  std::uint64_t stalled_ = 0;  // the update after which a peer's copy was last slow to come
  std::jthread server_;
};

}  // namespace brigade::optimizer
