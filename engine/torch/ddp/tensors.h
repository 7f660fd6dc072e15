// torch's tensors, in the engine's terms.
#pragma once

#include <ATen/core/Tensor.h>
#include <brigade/types.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include <optional>
#include <string>
#include <vector>

#include "bucket/tensor_index.h"

namespace brigade::ddp {

struct NamedTensor {
  std::string name;
  at::Tensor tensor;
};

// Tells tensors apart, for as long as they live.
using Identity = const c10::TensorImpl*;
inline Identity identity_of(const at::Tensor& tensor) { return tensor.unsafeGetTensorImpl(); }
inline std::int64_t version_of(const at::Tensor& tensor) {
  return tensor.is_inference() ? 0 : tensor._version();
}

// A complex number counts as two of its real type.
std::optional<DType> number_type(at::ScalarType type);
at::ScalarType scalar_type(DType type);
at::ScalarType gradient_type(const at::Tensor& parameter);

bool is_strided(const at::Tensor& tensor);
// Strided memory that no subclass stands in front of.
bool is_plain(const at::Tensor& tensor);
// Plain, and its bytes are its values in order.
bool is_flat(const at::Tensor& tensor);
// Whether Python has ever held this very tensor. If so, the script may have its address.
inline bool was_seen(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj() != nullptr;
}
// Throws a UsageError unless the tensor is strided, and on a CPU or a CUDA device.
void require_dense(const NamedTensor& named);
// A list in the order of its names, with each subclass that shows its inner tensors replaced by
// those. Quantized weights are such, and copying one as a whole would round it again. It may take
// the GIL.
std::vector<NamedTensor> unwrapped(std::vector<NamedTensor> tensors);
// Leaves the target's version alone.
void overwrite(const at::Tensor& target, at::Tensor values);

// While it lives, this thread's tensors are ordinary ones, and nothing records what is done with
// them: not autograd, inference mode, torch.func, the tracer or a dispatch mode of the script's.
class Unobserved {
 public:
  Unobserved();
  ~Unobserved();

 private:
  c10::InferenceMode inference_{false};
  c10::NoGradGuard no_grad_;
  c10::impl::ExcludeDispatchKeyGuard transforms_;
  c10::impl::TorchDispatchModeTLS modes_;
};

DeviceId device_id(c10::Device device);
c10::Device torch_device(DeviceId device);
Stream current_stream(DeviceId device);

// Collective. Overwrites the tensor with that of `root`, and leaves its version alone.
void broadcast_in_place(Channel& channel, const at::Tensor& flat, int root);
// The same, once the ranks have checked that they hold the same names, types and shapes. The list
// is in the order of its names.
void sync_tensors(Channel& channel, std::vector<NamedTensor> tensors, int root);

// Collective. The sum of the ranks' sparse gradients for `parameter`, over `divisor`. This rank's
// may be undefined, but some rank has one.
at::Tensor sparse_mean(Channel& channel, const at::Tensor& parameter, const at::Tensor& gradient,
                       int divisor);

}  // namespace brigade::ddp
