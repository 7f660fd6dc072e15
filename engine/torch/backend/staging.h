// Contiguous stand-ins for the tensors of an operation.
//
// One belongs to one operation, and is used by whichever thread runs that.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <utility>
#include <vector>

namespace brigade::backend {

// What an operation does with its outputs. The root of a broadcast only reads its own.
enum class Access : std::uint8_t { read, write, update };

// Most tensors stand for themselves. A strided view, or one that is conjugated lazily, is copied.
class Staging {
 public:
  Staging(std::vector<at::Tensor> inputs, std::vector<at::Tensor> outputs, Access access);

  std::vector<at::Tensor> inputs;
  std::vector<at::Tensor> outputs;

  bool owes_copies() const { return !owed_.empty(); }
  // Keeps all of the tensors' memory from being used again before that stream is done with it.
  void keep_for(c10::Stream stream) const;
  // Copies the results to the outputs that had stand-ins.
  void copy_back();

 private:
  std::vector<std::pair<at::Tensor, at::Tensor>> owed_;  // to the first, from the second
};

}  // namespace brigade::backend
