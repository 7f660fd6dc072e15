// torch's tensors, in the engine's terms.
//
// Call the collectives here under the reducer's lock. If one fails, the channel is aborted.
#pragma once

#include <ATen/core/Tensor.h>
#include <brigade/types.h>

#include <optional>
#include <string>
#include <vector>

#include "bucket/tensor_index.h"
#include "torch/internals.h"

namespace brigade::ddp {

using internals::Identity;
using internals::identity_of;
using internals::NoModesGuard;

struct NamedTensor {
  std::string name;
  at::Tensor tensor;
};

// A complex number counts as two of its real type.
std::optional<DType> number_type(at::ScalarType type);
at::ScalarType scalar_type(DType type);
at::ScalarType gradient_type(const at::Tensor& parameter);

bool is_strided(const at::Tensor& tensor);
// Strided memory that no subclass stands in front of.
bool is_plain(const at::Tensor& tensor);
// Plain, and its bytes are its values in order.
bool is_flat(const at::Tensor& tensor);

// Throws a UsageError unless the tensor is strided, and on a CPU or a CUDA device.
void require_dense(const NamedTensor& named);
// Replaces each tensor subclass that shows its inner tensors by those tensors. Quantized weights
// are such subclasses, and copying one as a whole would round it again. Both lists are in the order
// of their names. It may take the GIL.
std::vector<NamedTensor> unwrapped(std::vector<NamedTensor> tensors);
// Copies `values` into `target`, and leaves the target's version alone.
void overwrite(const at::Tensor& target, at::Tensor values);
// Of all the tensor's values. Values on a GPU are copied to the host.
std::uint64_t checksum_of(const at::Tensor& tensor);

DeviceId device_id(c10::Device device);
c10::Device torch_device(DeviceId device);
Stream current_stream(DeviceId device);

// Collective. Overwrites the tensor with that of `root`, and leaves its version alone.
void broadcast_in_place(Channel& channel, const at::Tensor& flat, int root);
// Collective. Overwrites each tensor likewise, once the ranks have checked that they hold the same
// names, types and shapes. The list is in the order of its names.
void sync_tensors(Channel& channel, std::vector<NamedTensor> tensors, int root);

// Collective. This rank's sparse gradient for `parameter`, or else an empty one like its peers'.
at::Tensor sparse_or_empty(Channel& channel, const at::Tensor& parameter,
                           const at::Tensor& gradient);
// Collective. The sum of the ranks' sparse gradients for `parameter`, over `divisor`. This rank's
// gradient may be undefined, but some rank has one.
at::Tensor sparse_mean(Channel& channel, const at::Tensor& parameter, const at::Tensor& gradient,
                       int divisor);

}  // namespace brigade::ddp
