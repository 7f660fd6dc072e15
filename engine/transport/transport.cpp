#include "transport/transport.h"

namespace brigade {
namespace {

// It takes its memory when that is first asked for. So a new plan costs nothing until the next
// round, by when the old plan's results have usually been dropped.
class DeviceBucket final : public BucketMemory {
 public:
  DeviceBucket(Device& device, std::size_t bytes) : device_(device), bytes_(bytes) {}

  const std::shared_ptr<std::byte>& block() const override {
    if (!block_) block_ = device_.allocate(bytes_);
    return block_;
  }
  void retire(std::span<const ByteRange> /*kept*/) override { block_.reset(); }

 private:
  Device& device_;
  std::size_t bytes_;
  mutable std::shared_ptr<std::byte> block_;
};

}  // namespace

std::vector<std::unique_ptr<BucketMemory>> Transport::allocate(
    std::span<const BucketShape> shapes) {
  std::vector<std::unique_ptr<BucketMemory>> buckets;
  for (const BucketShape& shape : shapes) {
    buckets.push_back(std::make_unique<DeviceBucket>(device(), shape.bytes()));
  }
  return buckets;
}

}  // namespace brigade
