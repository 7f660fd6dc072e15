#include "torch/ddp/comm_hook.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <brigade/error.h>
#include <pybind11/functional.h>
#include <torch/csrc/utils/pybind.h>

#include <utility>

namespace brigade::ddp {
namespace {

// Waits for a hook's future, and returns its tensor. Any thread may call it or drop it.
using HookResult = std::function<at::Tensor()>;

HookResult call_hook(const CommHook::Function& hook, c10d::GradBucket bucket) {
  const pybind11::gil_scoped_acquire gil;
  const pybind11::object future = hook(std::move(bucket));
  if (!pybind11::hasattr(future, "wait")) {
    throw UsageError(cat("a communication hook must return a torch.futures.Future, not ",
                         std::string(pybind11::str(pybind11::type::of(future))), "."));
  }
  return [wait = future.attr("wait").cast<std::function<pybind11::object()>>()] {
    const pybind11::gil_scoped_acquire waiting;
    const pybind11::object value = wait();
    try {
      return value.cast<at::Tensor>();
    } catch (const pybind11::cast_error&) {
      throw UsageError(cat("the future of a communication hook must give a tensor, not ",
                           std::string(pybind11::str(pybind11::type::of(value))), "."));
    }
  };
}

}  // namespace

// The post event of a hook's bucket. The first to wait for it copies the result into the slots.
class CommHook::Pending final : public Event {
 public:
  Pending(const Reduction& job, Device& device, HookResult future)
      : job_(job), block_(job.memory->block()), device_(device), future_(std::move(future)) {}

  bool done() override { return copied_ && copied_->done(); }
  void block(Stream consumer) override { settle().block(consumer); }
  // The hook's future waits by the timeouts of its own collectives.
  void synchronize(Timeout timeout = {}) override { settle().synchronize(timeout); }

  Event& settle() {
    if (copied_) return *copied_;
    std::int64_t count = 0;
    for (const Span& span : job_.spans) count += static_cast<std::int64_t>(span.count);
    const at::Tensor result = future_();
    if (result.numel() != count) {
      throw UsageError(cat("the communication hook gave ", result.numel(), " elements for bucket ",
                           job_.bucket, ", which has ", count, "."));
    }

    const auto flat = result.to(torch_device(device_.id()), scalar_type(job_.type)).contiguous();
    const auto* place = static_cast<const std::byte*>(flat.const_data_ptr());
    const std::size_t width = size_of(job_.type);
    Stream stream = current_stream(device_.id());
    for (const Span& span : job_.spans) {
      device_.copy(stream, block_.get() + span.offset * width, place, span.count * width);
      place += span.count * width;
    }
    future_ = nullptr;
    return *(copied_ = device_.record(stream));
  }

 private:
  Reduction job_;
  std::shared_ptr<std::byte> block_;
  Device& device_;
  HookResult future_;
  EventPtr copied_;
};

std::function<EventPtr(Reduction)> CommHook::reducer_for(Model& model,
                                                         const BucketReducer& reducer) {
  std::vector<at::Tensor> tensors(reducer.tensors().size());
  for (const Parameter& parameter : model.parameters()) {
    if (parameter.has_slot) tensors[parameter.index] = parameter.tensor;
  }
  return [this, tensors, buckets = reducer.planner().layout()->buckets()](const Reduction& job) {
    const BucketPlan& plan = buckets[job.bucket].plan();
    std::vector<at::Tensor> parameters;
    for (const Slot& slot : plan.slots) {
      // Until the close makes a new plan, a parameter that has left the model has a stand-in.
      const auto stand_in = [&] {
        return at::zeros({}, at::dtype(scalar_type(plan.type)).device(torch_device(plan.device)))
            .expand({static_cast<std::int64_t>(slot.count)});
      };
      parameters.push_back(tensors[slot.tensor].defined() ? tensors[slot.tensor] : stand_in());
    }
    return reduce(job, buckets[job.bucket].device(), std::move(parameters), buckets.size());
  };
}

at::Tensor CommHook::reduce_sparse(const at::Tensor& parameter, const at::Tensor& gradient,
                                   std::size_t index, bool is_last) {
  const HookResult future =
      call_hook(hook_, c10d::GradBucket(index, index + (is_last ? 1 : 2), gradient, {}, {}, {},
                                        {parameter}, std::nullopt));
  const at::Tensor result = future();
  if (result.sizes() == parameter.sizes())
    return result.to(parameter.device(), gradient.scalar_type());
  throw UsageError(cat("the communication hook gave a tensor of shape ", result.sizes(),
                       " for a sparse gradient of shape ", parameter.sizes(), "."));
}

EventPtr CommHook::reduce(const Reduction& job, Device& device, std::vector<at::Tensor> parameters,
                          std::size_t buckets) {
  // A hook such as PowerSGD starts collectives from its futures' callbacks. With two buckets under
  // way, the host's threads would start them in a different order on each rank.
  if (const auto last = last_.lock(); last && device.id().kind == DeviceId::Kind::host) {
    last->settle();
  }

  // Hooks expect a buffer with no padding.
  std::vector<std::size_t> offsets;
  std::vector<std::size_t> lengths;
  std::vector<c10::IntArrayRef> shapes;
  std::size_t count = 0;
  for (std::size_t slot = 0; slot < job.spans.size(); ++slot) {
    offsets.push_back(std::exchange(count, count + job.spans[slot].count));
    lengths.push_back(job.spans[slot].count);
    shapes.push_back(parameters[slot].sizes());
  }
  const auto flat = at::empty({static_cast<std::int64_t>(count)},
                              at::dtype(scalar_type(job.type)).device(torch_device(device.id())));
  Stream stream = current_stream(device.id());
  for (const EventPtr& event : job.pre) event->block(stream);
  const std::size_t width = size_of(job.type);
  for (std::size_t slot = 0; slot < job.spans.size(); ++slot) {
    void* place = static_cast<std::byte*>(flat.data_ptr()) + offsets[slot] * width;
    if (const void* source = job.spans[slot].source) {
      device.copy(stream, place, source, lengths[slot] * width);
    } else {
      device.zero(stream, place, lengths[slot] * width);
    }
  }

  HookResult future =
      call_hook(hook_, c10d::GradBucket(job.bucket, buckets, flat, offsets, lengths, shapes,
                                        std::move(parameters), std::nullopt));
  auto pending = std::make_shared<Pending>(job, device, std::move(future));
  last_ = pending;
  return pending;
}

}  // namespace brigade::ddp
