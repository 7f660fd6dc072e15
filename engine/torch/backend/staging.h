// Contiguous stand-ins for the tensors of an operation.
//
// One belongs to one operation, and is used by whichever thread runs that.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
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

  // The GPU that holds the contiguous copies, if there are any on a GPU.
  std::optional<c10::Device> gpu() const;
  // Keeps the memory of the stand-ins, and of the outputs that they are copied to, from being used
  // again before that stream is done with it.
  void keep_for(c10::Stream stream) const;
  // Copies the results to the outputs that had stand-ins.
  void copy_back();

 private:
  at::Tensor stand_in(const at::Tensor& tensor, bool with_values);

  std::vector<at::Tensor> stand_ins_;
  std::vector<std::pair<at::Tensor, at::Tensor>> owed_;  // to the first, from the second
};

}  // namespace brigade::backend
