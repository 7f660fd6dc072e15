// What torch.distributed holds for a group. It passes every call on to the Backend.
#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "torch/backend/backend.h"

namespace brigade::backend {

// torch's own ProcessGroup calls every plug-in "custom", in its logs too, and denies that one has
// sequence numbers. This one differs in nothing else.
class ProcessGroup final : public c10d::ProcessGroup {
 public:
  // `front` is the backend, or torch's debugging wrapper around it.
  ProcessGroup(const TorchStore& store, c10::intrusive_ptr<Backend> backend,
               const c10::intrusive_ptr<c10d::Backend>& front)
      : c10d::ProcessGroup(store, backend->getRank(), backend->getSize()),
        backend_(std::move(backend)) {
    setDefaultBackend(BackendType::CUSTOM);
    for (const auto device : {at::kCPU, at::kCUDA}) setBackend(device, BackendType::CUSTOM, front);
    // torch gives `device_id` only to a group that it made itself, but then tells the backend.
    backend_->on_bound = [this](at::Device device) { setBoundDeviceId(device); };
  }
  ~ProcessGroup() override { backend_->on_bound = nullptr; }

  const std::string getBackendName() const override { return "brigade"; }
  std::uint64_t getSequenceNumberForGroup() override {
    return backend_->getSequenceNumberForGroup();
  }

 private:
  const c10::intrusive_ptr<Backend> backend_;
};

}  // namespace brigade::backend
