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

struct Snapshot {
  // `manifest` describes the buffers, and `device` is where the snapshot is to be.
  static Snapshot of(const std::vector<NamedTensor>& buffers,
                     std::shared_ptr<const Manifest> manifest, Device& device);
  // As one tensor of bytes on the host, and back.
  at::Tensor encode() const;
  static Snapshot decode(const at::Tensor& body, Device& device);

  // An entry's part of `bytes`, as a tensor like its buffer.
  at::Tensor values(const Manifest::Entry& entry) const;
  // Overwrites a buffer that the entry fits, and leaves its version alone.
  void restore(const Manifest::Entry& entry, const at::Tensor& buffer, Device& device) const;
  bool operator==(const Snapshot& other) const;

  std::shared_ptr<const Manifest> manifest;
  at::Tensor bytes;  // never changed
};

}  // namespace brigade::ddp
