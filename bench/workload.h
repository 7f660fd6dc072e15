// Gradients with known values, for a benchmark that verifies what it times.
#pragma once

#include <brigade/brigade.h>

#include <memory>
#include <vector>

#include "device/device.h"

namespace brigade::bench {

// `buckets` equal buckets of `tensors` equal tensors. One pass goes through all the buckets, so
// each has left the cache before its turn comes again, as real gradients have.
class Workload {
 public:
  struct Shape {
    std::size_t buckets = 0;
    std::size_t tensors = 0;  // in a bucket
    std::size_t count = 0;    // of elements in a tensor
    DType type{};

    std::size_t tensor_bytes() const { return count * size_of(type); }
    std::size_t bucket_bytes() const { return tensors * tensor_bytes(); }
    std::size_t bytes() const { return buckets * bucket_bytes(); }
  };

  Workload(Device& device, Shape shape, int rank, int ranks);

  Device& device() const { return device_; }
  bool on_host() const { return device_.id().kind == DeviceId::Kind::host; }
  const Shape& shape() const { return shape_; }
  // Tensors are numbered through all the buckets.
  std::byte* gradient(std::size_t tensor) const;

  // Gives every gradient new values, so that no earlier result can pass for a later one.
  void refill();
  // Throw unless `data` holds that tensor's mean over the ranks, or this rank's own values.
  void verify_mean(std::size_t tensor, const void* data) const;
  void verify_copy(std::size_t tensor, const void* data) const;

 private:
  std::vector<std::byte> pattern(double offset) const;
  void verify(std::size_t tensor, const void* data, const std::vector<std::byte>& pattern) const;

  Device& device_;
  Shape shape_;
  int rank_;
  int ranks_;
  int generation_ = 0;
  std::shared_ptr<std::byte> gradients_;
  std::vector<std::byte> own_;
  std::vector<std::byte> mean_;
};

}  // namespace brigade::bench
