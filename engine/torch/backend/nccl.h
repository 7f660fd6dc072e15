// CUDA tensors go to torch's own NCCL backend.
#pragma once

#include <functional>
#include <mutex>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "torch/store.h"

namespace brigade::backend {

// That backend, for one group. It is made only when a call names a GPU, since newer versions of
// torch bind it to one as it is made, and would otherwise guess which.
//
// Any thread may call it.
class Nccl {
 public:
  using Backend = c10::intrusive_ptr<c10d::Backend>;

  // Whether this process has a GPU, and torch has NCCL. Asking does not start CUDA.
  static bool is_available();

  // The members must be watched. `options` may be null.
  Nccl(const TorchStore& store, const Membership& members,
       c10::intrusive_ptr<c10d::Backend::Options> options);

  // Unless it is `eager`, the backend connects at its first operation.
  Backend open(c10::Device gpu, bool eager = false);
  // Null until it has been opened.
  Backend if_open();
  // Applies a setting now, or as it is opened.
  void configure(const std::function<void(c10d::Backend&)>& setting);
  // As torch's `_add_ephemeral_timeout`.
  void extend_timeout(std::chrono::milliseconds by);

 private:
  const TorchStore store_;
  const Membership& members_;
  const c10::intrusive_ptr<c10d::Backend::Options> options_;
  std::mutex opening_;  // for the settings. The GIL is taken under it.
  std::vector<std::function<void(c10d::Backend&)>> settings_;
  std::mutex mutex_;
  Backend backend_;
};

// Frees the streams that wait in these backends' collectives, for good. The current stream gets
// `grace` to finish first. Call it without the GIL; it ends by a deadline.
void abort_together(const std::vector<c10d::Backend*>& backends, std::chrono::milliseconds grace);

}  // namespace brigade::backend
