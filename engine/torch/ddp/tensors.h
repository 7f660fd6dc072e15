// torch's tensors, in the engine's terms.
#pragma once

#include <ATen/core/Tensor.h>
#include <brigade/types.h>

#include <optional>
#include <string>
#include <vector>

#include "bucket/roster.h"

namespace brigade::ddp {

struct NamedTensor {
  std::string name;
  at::Tensor tensor;
};

// A complex number counts as two of its real type.
std::optional<DType> number_type(at::ScalarType type);
at::ScalarType scalar_type(DType type);

bool is_plain(const at::Tensor& tensor);
// Throws a UsageError unless the tensor is plain dense memory on a CPU or a CUDA device.
void require_plain(const NamedTensor& named);
DeviceId device_id(c10::Device device);
c10::Device torch_device(DeviceId device);
Stream current_stream(DeviceId device);

// The type and shape of each, under "`kind` name".
void add_facts(Facts& facts, const char* kind, const std::vector<NamedTensor>& tensors);

// Collective. Overwrites the tensors with those of `root`, and leaves their versions alone.
void broadcast_tensors(Channel& channel, const std::vector<NamedTensor>& tensors, int root);

// Collective. The sum of the ranks' sparse gradients for `parameter`, over `divisor`. This rank's
// may be undefined, but some rank has one.
at::Tensor sparse_mean(Channel& channel, const at::Tensor& parameter, const at::Tensor& gradient,
                       int divisor);

}  // namespace brigade::ddp
