// What the backend adds to NCCL's work on a GPU.
#pragma once

#include <c10/core/Event.h>

#include <optional>

#include "torch/backend/operation.h"

namespace brigade::backend {

// A place in a stream, for any thread. A bare c10::Event makes a context on the current GPU of each
// thread that records or destroys it, which for a helper thread is GPU 0.
class StreamMark {
 public:
  explicit StreamMark(c10::Stream stream);
  StreamMark(const StreamMark&) = delete;
  StreamMark& operator=(const StreamMark&) = delete;
  ~StreamMark();

  bool has_passed() const;
  // Has the GPU's current stream wait for it.
  void block_current_stream() const;

 private:
  const c10::Device gpu_;
  std::optional<c10::Event> event_;
};

// Queues the copies from the stand-ins to the strided outputs, to follow NCCL's `work`. So they
// happen whether or not the caller waits, and every stream that waits comes after them. The
// stand-ins last until then. `work` is null if NCCL has used the current stream, and so is the
// result.
WorkPtr with_copies_back(WorkPtr work, std::vector<Staging> stagings, Tensors outputs);

}  // namespace brigade::backend
