#include "torch/ddp/leased.h"

#include <brigade/error.h>
#include <torch/library.h>

#include <atomic>
#include <utility>

#include "torch/internals.h"

namespace brigade::ddp {
namespace {

std::atomic<bool> leases_on_gpus{false};

void end_lease(void* held) { delete static_cast<Lease*>(held); }

void record_stream(c10::DispatchKeySet keys, at::Tensor& tensor, c10::Stream stream) {
  const Lease* lease =
      tensor.has_storage() ? tensor.storage().data_ptr().cast_context<Lease>(end_lease) : nullptr;
  if (lease == nullptr) return internals::record_stream_below_select(keys, tensor, stream);
  if (stream.device() != tensor.device()) {
    throw UsageError(cat("record_stream was given a stream of ", stream.device(),
                         " for a gradient on ", tensor.device(),
                         " that lives in a bucket. Let that stream read a clone of it."));
  }
  Leases::add_reader(*lease, stream.native_handle());
}

}  // namespace

void point_at(SlotRef slot, Lease lease, const c10::Storage& storage) {
  storage.set_data_ptr_noswap(
      {slot.address(), new Lease(std::move(lease)), end_lease, storage.device()});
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

}  // namespace brigade::ddp
