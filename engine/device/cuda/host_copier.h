// Copies between a GPU and any host memory, and waits for each copy.
//
// The bytes pass through the copier's own pinned buffer. Given the caller's memory, CUDA may either
// block with no deadline, or still use that memory after a wait has thrown.
//
// One thread at a time may call a copier. It throws what the GPU's events throw, and then stays
// broken.
#pragma once

#include <memory>

#include "device/cuda/device.h"

namespace brigade::cuda {

class HostCopier {
 public:
  // `gpu` must outlast the copier. Copies longer than `buffer_bytes` go in parts.
  HostCopier(Gpu& gpu, std::size_t buffer_bytes);

  // Copies come after the work that has been queued on this stream.
  Stream stream() const { return stream_.get(); }
  void upload(void* destination, const void* source, std::size_t bytes);
  void download(void* destination, const void* source, std::size_t bytes);

 private:
  void wait() { gpu_.record(stream())->synchronize(); }

  Gpu& gpu_;
  const std::size_t buffer_bytes_;
  const std::shared_ptr<void> buffer_;
  const std::shared_ptr<void> stream_;  // last, so that it drains before the buffer is freed
};

}  // namespace brigade::cuda
