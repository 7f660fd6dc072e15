// ATen's CUDA operators, which loading this library replaces.
//
// Each call is first rehearsed: torch's real CUDA kernel runs with its launches doing nothing, so
// that it checks its arguments and allocates its results as it would on a GPU. Then the CPU's
// kernel is queued on the current stream, with aliases of the same memory. They own nothing, so
// memory that is used again too early really is corrupted.
#include <ATen/ThreadLocalState.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/util/ScopeExit.h>

#include <future>
#include <set>

#include "simulation/machine.h"
#include "simulation/torch/on_cpu.h"

namespace brigade::simulation {
namespace {

using at::Tensor;
using Key = c10::DispatchKey;

// The undefined ones too.
std::vector<Tensor> tensors_in(c10::ArrayRef<c10::IValue> values) {
  std::vector<Tensor> all;
  for (const c10::IValue& value : values) {
    if (value.isTensor()) all.push_back(value.toTensor());
    if (!value.isTensorList() && !value.isOptionalTensorList()) continue;
    for (const Tensor& tensor : tensors_in(value.toListRef())) all.push_back(tensor);
  }
  return all;
}

// Any thread may come to run a stream's work, in the midst of whatever it was doing. While this
// lives, it has no autograd, autocast, profiler or mode of a script's.
class Plain {
 public:
  static const at::ThreadLocalState& fresh() {
    static const auto* const state =
        std::async(std::launch::async, [] { return new at::ThreadLocalState; }).get();
    return *state;
  }

 private:
  at::ThreadLocalStateGuard state_{fresh()};
  c10::NoGradGuard no_grad_;
  c10::impl::ExcludeDispatchKeyGuard no_autograd_{
      c10::autograd_dispatch_keyset_with_ADInplaceOrView};
};

// Two streams may work on different columns of a matrix, so a tensor with gaps is declared in runs.
// Past `budget` runs, the gaps count as touched.
void touch_runs(Launch& launch, const Tensor& tensor, bool writes, std::int64_t budget = 256) {
  const auto bytes =
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
  std::int64_t outer = -1;
  for (std::int64_t dimension = 0; dimension < tensor.dim(); ++dimension) {
    if (tensor.size(dimension) > 1 &&
        (outer < 0 || tensor.stride(dimension) > tensor.stride(outer))) {
      outer = dimension;
    }
  }
  if (bytes <= tensor.nbytes() || tensor.size(outer) > budget) {
    launch.touch(tensor.const_data_ptr(), bytes, writes);
    return;
  }
  for (const Tensor& run : tensor.unbind(outer)) {
    touch_runs(launch, run, writes, budget / tensor.size(outer));
  }
}

Tensor alias_of(Launch& launch, const Tensor& tensor, bool writes) {
  if (!tensor.is_cuda()) {  // a scalar or an index, which a launch would have copied
    Tensor copy = tensor.clone();
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
      copy.unsafeGetTensorImpl()->set_wrapped_number(true);
    }
    return copy;
  }
  const at::TensorOptions options(tensor.scalar_type());
  if (tensor.numel() == 0) return at::empty_strided(tensor.sizes(), tensor.strides(), options);
  touch_runs(launch, tensor, writes);
  Tensor alias = at::from_blob(launch.touch(tensor.const_data_ptr(), 0, writes), tensor.sizes(),
                               tensor.strides(), options);
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

// So that work which is queued on a tensor after its end is reported.
void follow_allocator() {
  namespace allocator = c10::cuda::CUDACachingAllocator;
  if (allocator::name() != "native") return;
  allocator::attachAllocatorTraceTracker([]<class Entry>(const Entry& entry) {
    const bool freed = entry.action_ == Entry::FREE_COMPLETED;
    // The pool of a CUDA graph frees what its replays still use.
    if ((!freed && entry.action_ != Entry::ALLOC) || entry.mempool_ != c10::MempoolId_t()) return;
    const Locked machine;
    if (machine.refusal() != cudaSuccess) return;
    machine->memory.mark_freed(reinterpret_cast<void*>(entry.addr_), entry.size_,
                               freed ? "torch's allocator" : nullptr);
  });
}

class Kernel final : public c10::OperatorKernel {
 public:
  Kernel(const c10::OperatorHandle& op, Key key)
      : real_(op.getComputedKernelForDispatchKey(key)),
        name_(c10::toString(op.operator_name())),
        dense_(key == Key::CUDA),
        random_(op.hasTag(at::Tag::nondeterministic_seeded)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) const {
    if (this_thread().rehearsing) return real_.callBoxed(op, keys, stack);
    const std::size_t base = stack->size() - op.schema().arguments().size();
    const Stack arguments(stack->begin() + static_cast<std::ptrdiff_t>(base), stack->end());
    std::optional<at::Device> gpu;
    bool several_gpus = false;
    bool all_on_gpus = true;
    for (const Tensor& tensor : tensors_in(arguments)) {
      if (!tensor.defined()) continue;
      all_on_gpus &=
          tensor.is_cuda() && tensor.layout() == at::kStrided && !tensor._is_zerotensor();
      if (!tensor.is_cuda()) continue;
      several_gpus |= gpu && *gpu != tensor.device();
      if (!gpu) gpu = tensor.device();
    }
    if (name_ == "aten::copy_" && (several_gpus || !all_on_gpus)) {
      return real_.callBoxed(op, keys, stack);  // which ends in cudaMemcpyAsync
    }
    for (const c10::IValue& value : arguments) {
      if (!gpu && value.isDevice()) gpu = value.toDevice();
    }
    const c10::DeviceGuard guard(gpu.value_or(at::Device(at::kCUDA)));
    const at::Device device = guard.current_device();
    auto* stream = static_cast<cudaStream_t>(
        c10::impl::VirtualGuardImpl(at::kCUDA).getStream(device).native_handle());
    [[maybe_unused]] static const bool following = (follow_allocator(), true);

    const auto seed = random_ ? std::optional(seed_for(arguments, device, stream)) : std::nullopt;
    const bool rehearsed = dense_ && rehearse(op, keys, stack);
    const Plain plain;
    if (rehearsed && !several_gpus) {
      return queue(op, arguments, c10::ArrayRef(*stack).slice(base), seed, stream);
    }
    stack->resize(base);
    for (c10::IValue& result : at_once(op, arguments, seed, device))
      stack->push_back(std::move(result));
  }

 private:
  // The rehearsal moves the generator on, as the real kernel does.
  static std::uint64_t seed_for(const Stack& arguments, at::Device device, cudaStream_t stream) {
    at::Generator generator = at::detail::getCUDAHooks().getDefaultGenerator(device.index());
    for (const c10::IValue& value : arguments) {
      if (value.isGenerator()) generator = value.toGenerator();
    }
    cudaStreamCaptureStatus capture{};
    cudaStreamIsCapturing(stream, &capture);
    if (capture != cudaStreamCaptureStatusNone) return 1;
    return generator.current_seed() * 1000003 + generator.get_offset();
  }

  bool rehearse(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) const {
    this_thread().rehearsing = true;
    const auto end = c10::make_scope_exit([] { this_thread().rehearsing = false; });
    try {
      real_.callBoxed(op, keys, stack);
      return true;
    } catch (const CannotRehearse&) {
      return false;
    }
  }

  void queue(const c10::OperatorHandle& op, const Stack& arguments,
             c10::ArrayRef<c10::IValue> results, std::optional<std::uint64_t> seed,
             cudaStream_t stream) const {
    const c10::FunctionSchema& schema = op.schema();
    Locked machine;
    Launch launch(machine, name_.c_str());
    const auto alias = [&](const c10::IValue& value, bool writes) {
      return map_tensors(value, [&](const Tensor& each) { return alias_of(launch, each, writes); });
    };
    Stack inputs;
    Stack outputs;
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      inputs.push_back(alias(arguments[i], is_written(schema.arguments()[i])));
    }
    for (std::size_t i = 0; i < results.size(); ++i) {
      outputs.push_back(schema.returns()[i].alias_info() ? c10::IValue() : alias(results[i], true));
    }
    const cudaError_t status = launch.queue(stream, [op, inputs, outputs, seed] {
      const Plain plain;
      const Stack made = compute_on_cpu(op, inputs, seed);
      for (std::size_t i = 0; i < outputs.size(); ++i) copy_results(outputs[i], made[i]);
      return true;
    });
    TORCH_CHECK(status == cudaSuccess, "CUDA error: ", cudaGetErrorString(status), " in ", name_);
  }

  // A by-product that is kept for backward may have another shape on CPUs, or be absent there.
  static void copy_results(const c10::IValue& destination, const c10::IValue& source) {
    const auto to = tensors_in(destination);
    const auto from = tensors_in(source);
    for (std::size_t i = 0; i < to.size(); ++i) {
      if (!to[i].defined() || !from[i].defined() || to[i].numel() != from[i].numel()) continue;
      to[i].copy_(from[i].reshape(to[i].sizes()));
    }
  }

  // For results whose shapes or values the host needs. Real copies bring the arguments, and wait.
  static Stack at_once(const c10::OperatorHandle& op, const Stack& arguments,
                       std::optional<std::uint64_t> seed, at::Device device) {
    const c10::FunctionSchema& schema = op.schema();
    Stack copies;
    for (const c10::IValue& value : arguments) copies.push_back(map_tensors(value, &Tensor::cpu));
    Stack results = compute_on_cpu(op, copies, seed);
    Stack written;
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      if (!is_written(schema.arguments()[i])) continue;
      written.push_back(arguments[i]);
      const auto to = tensors_in(arguments[i]);
      const auto from = tensors_in(copies[i]);
      for (std::size_t k = 0; k < to.size(); ++k) {
        if (!to[k].is_sparse() && to[k].sizes() != from[k].sizes()) to[k].resize_(from[k].sizes());
        to[k].copy_(from[k].to(to[k].device()));
      }
    }
    const auto all = tensors_in(arguments);
    const auto type = !all.empty() && all[0].defined() ? all[0].scalar_type() : at::kFloat;
    const auto upload = [&](const Tensor& tensor) {
      const bool widened = is_narrow(type) && tensor.scalar_type() == at::kFloat;
      return tensor.to(device, widened ? type : tensor.scalar_type());
    };
    for (std::size_t i = 0; i < results.size(); ++i) {
      results[i] = is_written(schema.returns()[i]) ? written[i] : map_tensors(results[i], upload);
    }
    return results;
  }

  const c10::SafeKernelFunction real_;
  const std::string name_;
  const bool dense_;
  const bool random_;
};

bool is_view(const c10::FunctionSchema& schema) {
  return std::ranges::any_of(schema.returns(), [](const c10::Argument& result) {
    return result.alias_info() && !result.alias_info()->isWrite();
  });
}

struct Quiet : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

bool replace_operators() {
  // These launch nothing, or only copy.
  const std::set<std::string> kept{
      "empty",     "empty_strided", "resize_",           "set_",
      "is_set_to", "record_stream", "_resize_output_",   "_local_scalar_dense",
      "is_pinned", "_pin_memory",   "_fused_sdp_choice", "_efficientzerotensor",
      "_to_sparse"};
  // These have one kernel for all devices, which launches for CUDA itself.
  const std::set<std::string> shared{"copy_", "convolution"};
  const std::set<std::string> sparse{"_coalesce",   "add",         "add_",        "mul",
                                     "mul_",        "sum",         "_sparse_sum", "native_norm",
                                     "sparse_mask", "index_select"};
  Quiet quiet;  // about each kernel that is overridden
  const c10::WarningUtils::WarningHandlerGuard no_warnings(&quiet);
  auto& dispatcher = c10::Dispatcher::singleton();
  static auto* registrations = new std::vector<c10::RegistrationHandleRAII>;
  for (const c10::OperatorName& id : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(id);
    if (!op || !id.name.starts_with("aten::")) continue;
    const auto replace = [&](Key key) {
      auto kernel = c10::KernelFunction::makeFromBoxedKernel(
          c10::BoxedKernel::makeFromFunctor(std::make_unique<Kernel>(*op, key)));
      registrations->push_back(
          dispatcher.registerImpl(id, key, std::move(kernel), std::nullopt, nullptr, "simulation"));
    };
    const std::string name = id.name.substr(std::string_view("aten::").size());
    if (op->hasKernelForDispatchKey(Key::CUDA)
            ? !is_view(op->schema()) && !kept.contains(name)
            : shared.contains(name) && id.overload_name.empty()) {
      replace(Key::CUDA);
    }
    if (op->hasKernelForDispatchKey(Key::SparseCUDA) && sparse.contains(name)) {
      replace(Key::SparseCUDA);
    }
  }
  at::Context& context = at::globalContext();
  context.setUserEnabledCuDNN(false);
  context.setSDPUseFlash(false);
  context.setSDPUseMemEfficient(false);
  context.setSDPUseCuDNN(false);
  return true;
}

[[maybe_unused]] const bool replaced = replace_operators();

}  // namespace
}  // namespace brigade::simulation
