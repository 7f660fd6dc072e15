#include "torch/ddp/tensors.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <brigade/error.h>
#include <torch/csrc/utils/pybind.h>

#include <algorithm>
#include <array>
#include <bit>
#include <set>
#include <utility>

#include "optimizer/state.h"
#include "torch/ddp/snapshot.h"

namespace brigade::ddp {
namespace {

using internals::is_subclass;

// Smaller tensors travel together, in a copy of about this size.
constexpr std::size_t batch_bytes = 4 << 20;

// The tensors are on one device.
void broadcast_batch(Channel& channel, const std::vector<NamedTensor>& batch, int root) {
  const at::Tensor& first = batch.front().tensor;
  // Whether it is flat may differ between ranks. Either way the same bytes travel.
  if (batch.size() == 1 && is_flat(first)) return broadcast_in_place(channel, first, root);
  const Snapshot copy = Snapshot::of(batch, first.device());
  const auto& entries = copy.manifest->entries();
  const auto bytes =
      static_cast<std::int64_t>(entries.back().range.offset + entries.back().range.size);
  broadcast_in_place(channel, copy.bytes.narrow(0, 0, bytes), root);
  for (std::size_t i = 0; i < batch.size() && channel.members().rank != root; ++i) {
    copy.restore(entries[i], batch[i].tensor);
  }
}

// Every rank's `mine` in a row, along the first dimension, in which the ranks have these `sizes`.
at::Tensor all_gather_rows(Channel& channel, const at::Tensor& mine, c10::IntArrayRef sizes) {
  const int rank = channel.members().rank;
  auto shape = mine.sizes().vec();
  shape[0] = std::ranges::max(sizes);
  shape.insert(shape.begin(), std::ssize(sizes));
  const at::Tensor blocks = at::empty(shape, mine.options());
  blocks[rank].narrow(0, 0, sizes[rank]).copy_(mine);
  const DeviceId id = device_id(mine.device());
  const std::size_t bytes = blocks[0].nbytes();
  channel.run({OpKind::allgather, bytes},
              Arrays::all_gather(blocks.data_ptr(), bytes, channel.members()), id,
              current_stream(id));
  std::vector<at::Tensor> rows = blocks.unbind();
  for (std::size_t i = 0; i < rows.size(); ++i) rows[i] = rows[i].narrow(0, 0, sizes[i]);
  return at::cat(rows);
}

// `dims` has a bit for each number of sparse dimensions that some rank's gradient has.
int agreed_sparse_dim(std::uint64_t dims, const at::Tensor& parameter) {
  if (std::has_single_bit(dims)) return std::countr_zero(dims);
  throw MismatchError(cat("the ranks' sparse gradients of shape ", parameter.sizes(),
                          " differ in their number of sparse dimensions."));
}

at::Tensor empty_sparse(const at::Tensor& parameter, int sparse_dim) {
  auto shape = parameter.sizes().slice(sparse_dim).vec();
  shape.insert(shape.begin(), 0);
  const auto options = parameter.options().dtype(gradient_type(parameter));
  return internals::make_sparse(at::empty({sparse_dim, 0}, options.dtype(at::kLong)),
                                at::empty(shape, options), parameter.sizes(),
                                options.layout(at::kSparse));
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
  const internals::Unversioned unversioned;
  at::Tensor part = target;
  // An expanded tensor is written through one element of each repeated dimension.
  for (std::int64_t dim = 0; dim < part.dim(); ++dim) {
    if (part.stride(dim) != 0 || part.size(dim) == 0) continue;
    part = part.narrow(dim, 0, 1);
    values = values.narrow(dim, 0, 1);
  }
  part.copy_(values);
}

std::uint64_t checksum_of(const at::Tensor& tensor) {
  const at::Tensor dense = tensor.detach().to_dense();
  const at::Tensor values =
      is_flat(dense) ? dense.cpu() : at::empty(dense.sizes(), dense.scalar_type()).copy_(dense);
  return optimizer::checksum_of_bytes(values.const_data_ptr(), values.nbytes());
}

DeviceId device_id(c10::Device device) {
  return device.is_cpu() ? DeviceId{} : DeviceId::cuda(device.index());
}

c10::Device torch_device(DeviceId device) {
  if (device.kind == DeviceId::Kind::host) return at::kCPU;
  return {at::kCUDA, static_cast<c10::DeviceIndex>(device.index)};
}

Stream current_stream(DeviceId device) {
  if (device.kind == DeviceId::Kind::host) return nullptr;
  return internals::current_cuda_stream(torch_device(device));
}

void broadcast_in_place(Channel& channel, const at::Tensor& flat, int root) {
  const DeviceId id = device_id(flat.device());
  channel.run(broadcast_header(channel.members(), flat.nbytes(), root),
              Arrays::broadcast(flat.data_ptr(), flat.nbytes(), root), id, current_stream(id));
}

void sync_tensors(Channel& channel, std::vector<NamedTensor> tensors, int root) {
  const NoModesGuard no_modes;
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
  std::set<DeviceId> devices;
  for (auto next = tensors.begin(); next != tensors.end();) {
    std::vector batch{*next++};
    const c10::Device device = batch.front().tensor.device();
    for (std::size_t bytes = batch.front().tensor.nbytes(); next != tensors.end();
         batch.push_back(*next++)) {
      if ((bytes += next->tensor.nbytes()) > batch_bytes || next->tensor.device() != device) break;
    }
    broadcast_batch(channel, batch, root);
    devices.insert(device_id(device));
  }
  // Lightning wraps a model on a side stream, for which no other stream waits.
  for (const DeviceId id : devices) {
    channel.transport(id).device().record(current_stream(id))->synchronize();
  }
}

at::Tensor sparse_or_empty(Channel& channel, const at::Tensor& parameter,
                           const at::Tensor& gradient) {
  std::array<std::uint64_t, 1> dims{gradient.defined() ? 1ULL << gradient.sparse_dim() : 0};
  channel.allreduce_or<std::uint64_t>(dims);
  const int sparse_dim = agreed_sparse_dim(dims[0], parameter);
  return gradient.defined() ? gradient.detach() : empty_sparse(parameter, sparse_dim);
}

at::Tensor sparse_mean(Channel& channel, const at::Tensor& parameter, const at::Tensor& gradient,
                       int divisor) {
  const Membership& members = channel.members();
  at::Tensor mine = gradient.defined() ? gradient.detach().coalesce() : gradient;
  // Each rank's number of entries; then the number of sparse dimensions, as a bit.
  std::vector<std::int64_t> sizes(members.size() + 1);
  if (mine.defined()) {
    sizes[members.rank] = mine.values().size(0);
    sizes.back() = std::int64_t{1} << mine.sparse_dim();
  }
  channel.allreduce_or<std::int64_t>(sizes);
  const int sparse_dim = agreed_sparse_dim(sizes.back(), parameter);
  if (!mine.defined()) mine = empty_sparse(parameter, sparse_dim).coalesce();

  const at::ScalarType type = gradient_type(parameter);
  sizes.pop_back();
  const auto options = parameter.options();
  const at::Tensor indices = all_gather_rows(channel, mine.indices().t(), sizes);
  const at::Tensor values = all_gather_rows(channel, mine.values().to(type), sizes);

  // As for dense gradients, 16-bit values are added in fp32 and rounded once.
  const auto wide = c10::promoteTypes(type, at::kFloat);
  const auto sum =
      internals::make_sparse(indices.t().contiguous(), values.to(wide), parameter.sizes(),
                             options.dtype(wide).layout(at::kSparse));
  return sum.coalesce().div(divisor).to(type);
}

}  // namespace brigade::ddp
