#include "torch/ddp/leased.h"

#include <ATen/ops/empty.h>
#include <brigade/error.h>
#include <torch/library.h>

#include <atomic>
#include <optional>
#include <utility>

#include "torch/internals.h"

namespace brigade::ddp {
namespace {

std::atomic<bool> leases_on_gpus{false};

struct Held {
  Lease lease;
  std::optional<c10::Stream> stream;  // of a GPU: the one that the gradient was given to
};

void end_lease(void* held) { delete static_cast<Held*>(held); }

const Held* held_by(const at::Tensor& tensor) {
  return tensor.has_storage() ? tensor.storage().data_ptr().cast_context<Held>(end_lease) : nullptr;
}

void record_stream(c10::DispatchKeySet keys, at::Tensor& tensor, c10::Stream stream) {
  const Held* held = held_by(tensor);
  if (held == nullptr) return internals::record_stream_below_select(keys, tensor, stream);
  if (stream.device() != tensor.device()) {
    throw UsageError(cat("record_stream was given a stream of ", stream.device(),
                         " for a gradient on ", tensor.device(),
                         " that lives in a bucket. Let that stream read a clone of it."));
  }
  Leases::add_reader(held->lease, stream.native_handle());
}

}  // namespace

void point_at(SlotRef slot, Lease lease, const c10::Storage& storage) {
  auto* held = new Held{std::move(lease), {}};
  storage.set_data_ptr_noswap({slot.address(), held, end_lease, storage.device()});
  if (storage.device().is_cuda()) held->stream = internals::cuda_stream_of(storage.device());
}

// Every call passes BackendSelect, where this operator has no kernel of its own.
void prepare_gpu_leases(bool native_allocator) {
  [[maybe_unused]] static const auto* const registration = [] {
    auto* library = new torch::Library(torch::Library::IMPL, "aten",
                                       c10::DispatchKey::BackendSelect, __FILE__, __LINE__);
    return &library->impl("record_stream", TORCH_FN(record_stream));
  }();
  leases_on_gpus = native_allocator;
}

bool may_lease(c10::Device device) { return !device.is_cuda() || leases_on_gpus; }

at::Tensor safe_to_send(const at::Tensor& tensor) {
  const Held* held = tensor.is_cuda() ? held_by(tensor) : nullptr;
  if (held == nullptr) return tensor;
  Leases::add_reader(held->lease, internals::current_cuda_stream(tensor.device()));
  return tensor.clone();
}

// The gradient leaves its bucket, with all its views.
at::Tensor safe_to_receive(const at::Tensor& tensor) {
  const Held* held = tensor.is_cuda() ? held_by(tensor) : nullptr;
  if (held == nullptr) return tensor;
  const internals::NoModesGuard no_modes;
  const at::Tensor all = at::empty({0}, tensor.options().dtype(at::kByte)).set_(tensor.storage());
  const at::Tensor moved = safe_to_send(all);
  moved.record_stream(*held->stream);
  tensor.storage().set_data_ptr_noswap(moved.storage().set_data_ptr({nullptr, tensor.device()}));
  return tensor;
}

}  // namespace brigade::ddp
