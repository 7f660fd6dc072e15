// What torch.distributed holds for a group. It passes every call on to the Backend.
#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "torch/backend/backend.h"

namespace brigade::backend {

// torch's own ProcessGroup calls every plug-in "custom", in its logs too, denies that one has
// sequence numbers, and keeps its rank and size for ever. This one differs in nothing else.
class ProcessGroup final : public c10d::ProcessGroup {
 public:
  using c10d::ProcessGroup::ProcessGroup;
  ~ProcessGroup() override {
    if (backend_) backend_->on_bound = nullptr;
  }

  // Once at first, and again for each later generation of the group. `front` is the backend, or
  // torch's debugging wrapper around it.
  void use(c10::intrusive_ptr<Backend> backend, const c10::intrusive_ptr<c10d::Backend>& front) {
    if (backend_) {  // torch keeps a group's names in its backend
      backend_->on_bound = nullptr;
      front->setGroupUid(getGroupName());
      front->setGroupDesc(getGroupDesc());
    }
    backend_ = std::move(backend);
    backendTypeToBackend_.clear();
    setDefaultBackend(BackendType::CUSTOM);
    for (const auto device : {at::kCPU, at::kCUDA}) setBackend(device, BackendType::CUSTOM, front);
    // torch gives `device_id` only to a group that it made itself, but then tells the backend.
    backend_->on_bound = [this](at::Device device) { setBoundDeviceId(device); };
  }

  int getRank() const override { return backend_->getRank(); }
  int getSize() const override { return backend_->getSize(); }
  const std::string getBackendName() const override { return "brigade"; }
  std::uint64_t getSequenceNumberForGroup() override {
    return backend_->getSequenceNumberForGroup();
  }

 private:
  c10::intrusive_ptr<Backend> backend_;
};

}  // namespace brigade::backend
