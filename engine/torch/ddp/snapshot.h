// The values of a module's buffers at one moment, in one flat tensor that can travel.
//
// These are values that never change. A buffer that is not dense is a UsageError.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "torch/ddp/tensors.h"

namespace brigade::ddp {

// What a snapshot holds, and where.
class Manifest {
 public:
  struct Entry {
    std::string name;
    at::ScalarType type;
    std::vector<std::int64_t> sizes;
    ByteRange range;

    bool fits(const at::Tensor& tensor) const {
      return tensor.scalar_type() == type && tensor.sizes() == sizes;
    }
  };

  // Here and below, buffers are in the order of their names.
  explicit Manifest(const std::vector<NamedTensor>& buffers);
  // From what encode() gave.
  explicit Manifest(std::string_view text);
  std::string encode() const;

  const std::vector<Entry>& entries() const { return entries_; }
  std::size_t bytes() const { return bytes_; }
  bool describes(const std::vector<NamedTensor>& buffers) const;
  // Null unless there is an entry of that name, type and shape.
  const Entry* find(const NamedTensor& buffer) const;

 private:
  void add(std::string name, at::ScalarType type, std::vector<std::int64_t> sizes);

  std::vector<Entry> entries_;
  std::size_t bytes_ = 0;
};

// Where a snapshot of these is best kept: on the first GPU that has one of them.
c10::Device place_for(const std::vector<NamedTensor>& buffers);

struct Snapshot {
  static Snapshot of(const std::vector<NamedTensor>& buffers, c10::Device place);
  // These two wait for the current stream.
  std::string encode() const;
  std::string digest() const;
  static Snapshot decode(const std::string& text, c10::Device place);

  // Overwrites a buffer that the entry fits, and leaves its version alone.
  void restore(const Manifest::Entry& entry, const at::Tensor& buffer) const;

  std::shared_ptr<const Manifest> manifest;
  at::Tensor bytes;  // never changed
};

}  // namespace brigade::ddp
