#include "torch/backend/gpu_work.h"

#include <c10/core/DeviceGuard.h>
#include <c10/core/StreamGuard.h>

#include <utility>

#include "torch/internals.h"

namespace brigade::backend {
namespace {

class CopiedWork final : public c10d::Work {
 public:
  // The copies are the last work on the current stream.
  CopiedWork(WorkPtr nccl, Tensors outputs, c10::Stream stream)
      : Work(-1, nccl->retrieveOpType()),
        nccl_(std::move(nccl)),
        outputs_(std::move(outputs)),
        copied_(stream),
        future_(c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(),
                                                         std::vector{stream.device()})) {
    future_->markCompleted(outputs_);
  }

  bool isCompleted() override { return nccl_->isCompleted() && copied_.has_passed(); }
  bool wait(std::chrono::milliseconds timeout) override {
    const bool ended = nccl_->wait(timeout);
    synchronize();
    return ended;
  }
  void synchronize() override {
    copied_.block_current_stream();
    Work::synchronize();  // tells torch's functional collectives
  }
  void abort() override { nccl_->abort(); }
  Tensors result() override { return outputs_; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future_; }

 private:
  const WorkPtr nccl_;
  const Tensors outputs_;
  const StreamMark copied_;
  const c10::intrusive_ptr<c10::ivalue::Future> future_;
};

}  // namespace

StreamMark::StreamMark(c10::Stream stream) : gpu_(stream.device()) {
  const c10::DeviceGuard guard(gpu_);
  event_.emplace(gpu_.type()).record(stream);
}

StreamMark::~StreamMark() {
  try {
    const c10::DeviceGuard guard(gpu_);
    event_.reset();
  } catch (const c10::Error&) {
    // CUDA has failed or is ending, and makes no more contexts.
  }
}

bool StreamMark::has_passed() const {
  const c10::DeviceGuard guard(gpu_);
  return event_->query();
}

void StreamMark::block_current_stream() const {
  const c10::DeviceGuard guard(gpu_);
  event_->block(internals::cuda_stream_of(gpu_));
}

WorkPtr with_copies_back(WorkPtr work, std::vector<Staging> stagings, Tensors outputs) {
  const auto staged =
      std::ranges::find_if(stagings, [](const Staging& one) { return one.gpu().has_value(); });
  if (staged == stagings.end()) return work;
  if (!work) {
    for (Staging& staging : stagings) staging.copy_back();
    return work;
  }
  const c10::Stream stream = internals::pooled_cuda_stream(*staged->gpu());
  // The root of a gather or a scatter copies its own part on the caller's stream.
  const StreamMark caller(internals::cuda_stream_of(stream.device()));
  const c10::StreamGuard guard(stream);
  caller.block_current_stream();
  // The work's own wait lets go of torch's temporary tensors, as if the caller's stream had waited.
  // The calls that have such tensors also have a sound future.
  if (!internals::follow_future(*work)) work->wait();
  for (Staging& staging : stagings) {
    staging.keep_for(stream);
    staging.copy_back();
  }
  return c10::make_intrusive<CopiedWork>(std::move(work), std::move(outputs), stream);
}

}  // namespace brigade::backend
