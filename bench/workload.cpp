#include "workload.h"

#include <algorithm>
#include <cstring>

#include "core/text.h"
#include "kernels/cpu/kernels.h"

namespace brigade::bench {
namespace {

// Values are small whole numbers that repeat with this period, and each tensor starts at another
// phase. Even ranks add one and odd ranks take one away, so sums are exact in any order.
constexpr std::size_t period = 7;

double offset_of(int rank, int ranks) {
  if (ranks % 2 == 1 && rank == ranks - 1) return 0;
  return rank % 2 == 0 ? 1 : -1;
}

}  // namespace

Workload::Workload(Device& device, Shape shape, int rank, int ranks)
    : device_(device),
      shape_(shape),
      rank_(rank),
      ranks_(ranks),
      gradients_(device.allocate(shape.bytes())) {
  refill();
}

std::byte* Workload::gradient(std::size_t tensor) const {
  return gradients_.get() + tensor * shape_.tensor_bytes();
}

std::vector<std::byte> Workload::pattern(double offset) const {
  std::vector<float> values(shape_.count + period);
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] = static_cast<float>(static_cast<double>((i + generation_) % period) - 3 + offset);
  }
  std::vector<std::byte> bytes(values.size() * size_of(shape_.type));
  cpu::pack({values.data(), DType::fp32, bytes.data(), shape_.type, values.size()});
  return bytes;
}

void Workload::refill() {
  ++generation_;
  own_ = pattern(offset_of(rank_, ranks_));
  mean_ = pattern(0);
  for (std::size_t tensor = 0; tensor < shape_.buckets * shape_.tensors; ++tensor) {
    device_.copy(nullptr, gradient(tensor), &own_[tensor % period * size_of(shape_.type)],
                 shape_.tensor_bytes());
  }
  device_.record(nullptr)->synchronize();
}

void Workload::verify_mean(std::size_t tensor, const void* data) const {
  verify(tensor, data, mean_);
}

void Workload::verify_copy(std::size_t tensor, const void* data) const {
  verify(tensor, data, own_);
}

void Workload::verify(std::size_t tensor, const void* data,
                      const std::vector<std::byte>& pattern) const {
  std::vector<std::byte> actual(shape_.tensor_bytes());
  device_.copy(nullptr, actual.data(), data, actual.size());
  device_.record(nullptr)->synchronize();
  const std::byte* expected = &pattern[tensor % period * size_of(shape_.type)];
  if (std::memcmp(actual.data(), expected, actual.size()) == 0) return;
  const auto byte = std::mismatch(actual.begin(), actual.end(), expected).first - actual.begin();
  throw Error(cat("element ", byte / size_of(shape_.type), " of tensor ", tensor,
                  " is wrong on rank ", rank_));
}

}  // namespace brigade::bench
