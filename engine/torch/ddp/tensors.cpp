#include "torch/ddp/tensors.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <brigade/error.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/utils/pybind.h>

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

namespace brigade::ddp {
namespace {

// Smaller tensors travel together, in a copy of about this size.
constexpr std::size_t batch_bytes = 4 << 20;

// The tensors are contiguous, and on one device.
void broadcast_batch(Channel& channel, const std::vector<at::Tensor>& batch, std::size_t bytes,
                     int root) {
  if (batch.size() == 1) return broadcast_in_place(channel, batch.front(), root);
  const DeviceId id = device_id(batch.front().device());
  Device& device = channel.transport(id).device();
  const auto flat = at::empty({static_cast<std::int64_t>(bytes)},
                              at::dtype(at::kByte).device(batch.front().device()));
  const bool sends = channel.members().rank == root;
  if (!sends) broadcast_in_place(channel, flat, root);
  Stream stream = current_stream(id);
  auto* place = static_cast<std::byte*>(flat.data_ptr());
  for (const at::Tensor& tensor : batch) {
    void* data = tensor.data_ptr();
    device.copy(stream, sends ? place : data, sends ? data : place, tensor.nbytes());
    place += tensor.nbytes();
  }
  if (sends) broadcast_in_place(channel, flat, root);
}

bool is_subclass(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->is_python_dispatch();
}

void add_parts(std::vector<NamedTensor>& parts, const std::string& name, pybind11::handle tensor) {
  if (!pybind11::hasattr(tensor, "__tensor_flatten__")) {
    return parts.push_back({name, tensor.cast<at::Tensor>()});
  }
  const pybind11::tuple flattened = tensor.attr("__tensor_flatten__")();
  for (const auto inner : flattened[0]) {
    add_parts(parts, cat(name, ".", inner.cast<std::string>()), tensor.attr(inner));
  }
}

}  // namespace

std::optional<DType> number_type(at::ScalarType type) {
  for (const DType candidate : {DType::fp32, DType::fp64, DType::fp16, DType::bf16}) {
    if (c10::toRealValueType(type) == scalar_type(candidate)) return candidate;
  }
  return std::nullopt;
}

at::ScalarType scalar_type(DType type) {
  constexpr std::array types{at::kFloat, at::kDouble, at::kHalf, at::kBFloat16};
  return types.at(static_cast<std::size_t>(type));
}

at::ScalarType gradient_type(const at::Tensor& parameter) {
  return parameter.grad_dtype().value_or(parameter.scalar_type());
}

bool is_strided(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && !tensor.is_nested();
}

bool is_plain(const at::Tensor& tensor) {
  return is_strided(tensor) && !tensor.is_quantized() && !is_subclass(tensor);
}

bool is_flat(const at::Tensor& tensor) {
  return is_plain(tensor) && tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg();
}

void require_dense(const NamedTensor& named) {
  const at::Tensor& tensor = named.tensor;
  if (!tensor.is_cpu() && !tensor.is_cuda()) {
    throw UsageError(cat(named.name, " is on the device ", tensor.device(),
                         ", and brigade works on CPUs and CUDA devices. Move it to one of those."));
  }
  if (!is_strided(tensor) || tensor.is_quantized()) {
    throw UsageError(cat(named.name, " is not a dense tensor, so brigade cannot keep it in ",
                         "step. Add it to the module's _ddp_params_and_buffers_to_ignore."));
  }
}

std::vector<NamedTensor> unwrapped(std::vector<NamedTensor> tensors) {
  if (std::ranges::none_of(tensors, is_subclass, &NamedTensor::tensor)) return tensors;
  const pybind11::gil_scoped_acquire gil;
  std::vector<NamedTensor> parts;
  for (const auto& [name, tensor] : tensors) add_parts(parts, name, pybind11::cast(tensor));
  std::ranges::sort(parts, {}, &NamedTensor::name);
  return parts;
}

void overwrite(const at::Tensor& target, at::Tensor values) {
  // Below this, nothing counts versions or minds a tensor from inference mode.
  const at::AutoDispatchBelowADInplaceOrView unrecorded;
  at::Tensor part = target;
  // An expanded tensor is written through one element of each repeated dimension.
  for (std::int64_t dim = 0; dim < part.dim(); ++dim) {
    if (part.stride(dim) != 0 || part.size(dim) == 0) continue;
    part = part.narrow(dim, 0, 1);
    values = values.narrow(dim, 0, 1);
  }
  part.copy_(values);
}

Unobserved::Unobserved()
    : transforms_(c10::DispatchKeySet{c10::DispatchKey::FuncTorchDynamicLayerFrontMode,
                                      c10::DispatchKey::FuncTorchDynamicLayerBackMode,
                                      c10::DispatchKey::Tracer}),
      modes_(c10::impl::TorchDispatchModeTLS::get_state()) {
  c10::impl::TorchDispatchModeTLS::set_state({});
}

Unobserved::~Unobserved() { c10::impl::TorchDispatchModeTLS::set_state(std::move(modes_)); }

DeviceId device_id(c10::Device device) {
  return device.is_cpu() ? DeviceId{} : DeviceId::cuda(device.index());
}

c10::Device torch_device(DeviceId device) {
  if (device.kind == DeviceId::Kind::host) return at::kCPU;
  return {at::kCUDA, static_cast<c10::DeviceIndex>(device.index)};
}

Stream current_stream(DeviceId device) {
  if (device.kind == DeviceId::Kind::host) return nullptr;
  return c10::impl::VirtualGuardImpl(at::kCUDA).getStream(torch_device(device)).native_handle();
}

void broadcast_in_place(Channel& channel, const at::Tensor& flat, int root) {
  const DeviceId id = device_id(flat.device());
  Transport& transport = channel.transport(id);
  Stream stream = current_stream(id);
  channel.await(
      transport.broadcast(flat.data_ptr(), flat.nbytes(), root, transport.device().record(stream)),
      stream);
}

void sync_tensors(Channel& channel, std::vector<NamedTensor> tensors, int root) {
  const Unobserved unobserved;
  tensors = unwrapped(std::move(tensors));
  Facts facts;
  for (const NamedTensor& named : tensors) {
    require_dense(named);
    facts.emplace(cat("tensor ", named.name),
                  cat(named.tensor.scalar_type(), " on ", named.tensor.device().type(), ", shape ",
                      named.tensor.sizes()));
  }
  verify_facts(channel, facts);
  if (channel.members().size() == 1) return;
  std::vector<at::Tensor> batch;
  std::size_t bytes = 0;
  const auto send = [&] {
    if (!batch.empty()) broadcast_batch(channel, batch, std::exchange(bytes, 0), root);
    batch.clear();
  };
  for (const auto& [name, tensor] : tensors) {
    const bool direct = is_flat(tensor);
    if (!batch.empty() &&
        (bytes + tensor.nbytes() > batch_bytes || tensor.device() != batch.front().device())) {
      send();
    }
    batch.push_back(direct ? tensor : at::empty(tensor.sizes(), tensor.options()).copy_(tensor));
    bytes += tensor.nbytes();
    if (direct) continue;

    const at::Tensor copy = batch.back();
    send();
    overwrite(tensor, copy);
  }
  send();
}

at::Tensor sparse_mean(Channel& channel, const at::Tensor& parameter, const at::Tensor& gradient,
                       int divisor) {
  const Membership& members = channel.members();
  const at::Tensor mine = gradient.defined() ? gradient.detach().coalesce() : gradient;
  // Each rank's number of entries; then the number of sparse dimensions, as a bit.
  std::vector<std::int64_t> sizes(members.size() + 1);
  if (mine.defined()) {
    sizes[members.rank] = mine._nnz();
    sizes.back() = std::int64_t{1} << mine.sparse_dim();
  }
  channel.allreduce_or<std::int64_t>(sizes);
  const auto dims = static_cast<std::uint64_t>(sizes.back());
  if (!std::has_single_bit(dims)) {
    throw MismatchError(cat("the ranks' sparse gradients of shape ", parameter.sizes(),
                            " differ in their number of sparse dimensions."));
  }
  const int sparse_dim = std::countr_zero(dims);

  const at::ScalarType type = gradient_type(parameter);
  std::vector<at::Tensor> indices;
  std::vector<at::Tensor> values;
  for (int rank = 0; rank < members.size(); ++rank) {
    auto shape = parameter.sizes().slice(sparse_dim).vec();
    shape.insert(shape.begin(), sizes[rank]);
    indices.push_back(at::empty({sparse_dim, sizes[rank]}, parameter.options().dtype(at::kLong)));
    values.push_back(at::empty(shape, parameter.options().dtype(type)));
    if (sizes[rank] == 0) continue;
    if (rank == members.rank) {
      indices.back().copy_(mine._indices());
      values.back().copy_(mine._values());
    }
    broadcast_in_place(channel, indices.back(), rank);
    broadcast_in_place(channel, values.back(), rank);
  }

  // As for dense gradients, 16-bit values are added in fp32 and rounded once.
  const auto wide = c10::promoteTypes(type, at::kFloat);
  const auto sum = at::_sparse_coo_tensor_unsafe(
      at::cat(indices, 1), at::cat(values).to(wide), parameter.sizes(),
      parameter.options().dtype(wide).layout(at::kSparse));
  return sum.coalesce().div(divisor).to(type);
}

}  // namespace brigade::ddp
