#include "device/cuda/host_copier.h"

#include <algorithm>
#include <cstring>

namespace brigade::cuda {

HostCopier::HostCopier(Gpu& gpu, std::size_t buffer_bytes)
    : gpu_(gpu),
      buffer_bytes_(std::max<std::size_t>(buffer_bytes, 1)),
      buffer_(gpu.allocate_mapped(buffer_bytes_)),
      stream_(gpu.make_stream()) {}

void HostCopier::upload(void* destination, const void* source, std::size_t bytes) {
  for (std::size_t done = 0; done < bytes; done += buffer_bytes_) {
    const std::size_t part = std::min(buffer_bytes_, bytes - done);
    std::memcpy(buffer_.get(), static_cast<const std::byte*>(source) + done, part);
    gpu_.copy(stream(), static_cast<std::byte*>(destination) + done, buffer_.get(), part);
    wait();
  }
}

void HostCopier::download(void* destination, const void* source, std::size_t bytes) {
  for (std::size_t done = 0; done < bytes; done += buffer_bytes_) {
    const std::size_t part = std::min(buffer_bytes_, bytes - done);
    gpu_.copy(stream(), buffer_.get(), static_cast<const std::byte*>(source) + done, part);
    wait();
    std::memcpy(static_cast<std::byte*>(destination) + done, buffer_.get(), part);
  }
}

}  // namespace brigade::cuda
