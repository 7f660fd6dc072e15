// All of torch's private C++ API that brigade uses: what is in an `impl` namespace, has `unsafe` or
// a leading underscore in its name, or belongs to autograd's engine. torch may change any of it
// without notice, so after an upgrade this is the file to mend. brigade/_torch.py is Python's.
#pragma once

#include <ATen/SavedTensorHooks.h>
#include <ATen/ThreadLocalPythonObjects.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/record_stream_ops.h>
#include <brigade/error.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <typeinfo>
#include <utility>

namespace brigade::internals {

// Attributes of Python's objects: of a module, and of a backend or its options.
constexpr const char* module_parameters = "_parameters";
constexpr const char* module_buffers = "_buffers";
constexpr const char* module_children = "_modules";
constexpr const char* options_timeout = "_timeout";
constexpr const char* extend_timeout = "_add_ephemeral_timeout";
constexpr const char* gloo_options = "_Options";
constexpr const char* gloo_devices = "_devices";
constexpr const char* gloo_threads = "_threads";

// Tensors.

// Tells tensors apart, for as long as they live.
using Identity = const c10::TensorImpl*;
inline Identity identity_of(const at::Tensor& tensor) { return tensor.unsafeGetTensorImpl(); }

// A tensor's version grows with each write in place that autograd sees.
inline std::int64_t version_of(const at::Tensor& tensor) {
  return tensor.is_inference() ? 0 : tensor._version();
}

inline void bump_version(const at::Tensor& tensor) {
  if (!tensor.is_inference()) torch::autograd::impl::bump_version(tensor);
}

// Whether Python has ever held this very tensor. If so, the script may have its address.
inline bool was_seen(const at::Tensor& tensor) {
  return identity_of(tensor)->pyobj_slot()->load_pyobj() != nullptr;
}

inline bool is_subclass(const at::Tensor& tensor) {
  return identity_of(tensor)->is_python_dispatch();
}
// Autograd's stand-in for zeros, which has no memory.
inline bool is_lazy_zero(const at::Tensor& tensor) { return tensor._is_zerotensor(); }
inline at::Tensor base_of(const at::Tensor& view) { return at::Tensor(view._base()); }
inline void set_shape(const at::Tensor& tensor, c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
}
// A sparse tensor from indices and values, which are not checked.
inline const auto make_sparse = [](auto&&... parts) {
  return at::_sparse_coo_tensor_unsafe(parts...);
};

inline c10::Stream cuda_stream_of(c10::Device device) {
  return c10::impl::VirtualGuardImpl(at::kCUDA).getStream(device);
}
inline void* current_cuda_stream(c10::Device device) {
  return cuda_stream_of(device).native_handle();
}
// The next of torch's high-priority streams, which scripts seldom take for their own.
inline c10::Stream pooled_cuda_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(at::kCUDA).getStreamFromGlobalPool(device, true);
}

// Has the current stream wait for NCCL's work, with no other effect, and says whether it could.
// The future of a batch holds no tensor, and that of a gather or a scatter an error on all ranks
// but the root. Such futures order nothing.
inline bool follow_future(c10d::Work& work) {
  const auto future = work.getFuture();
  if (!future || !future->completed() || future->hasError() || future->storages().empty()) {
    return false;
  }
  future->wait();
  return true;
}

// The current stream of a GPU that the process has used: the current GPU, or else the first, as
// where a script never calls set_device(). Asking makes no context.
inline std::optional<c10::Stream> cuda_stream_in_use() {
  const auto& hooks = at::detail::getCUDAHooks();
  if (!hooks.hasCUDA()) return std::nullopt;
  const c10::impl::VirtualGuardImpl cuda(at::kCUDA);
  if (hooks.hasPrimaryContext(cuda.getDevice().index())) return cuda.getStream(cuda.getDevice());
  for (c10::DeviceIndex gpu = 0; gpu < cuda.deviceCount(); ++gpu) {
    if (hooks.hasPrimaryContext(gpu)) return cuda.getStream({at::kCUDA, gpu});
  }
  return std::nullopt;
}

// For a kernel at the dispatcher's key BackendSelect, to pass the call on.
constexpr c10::DispatchKeySet below_select(c10::DispatchKeySet::FULL_AFTER,
                                           c10::DispatchKey::BackendSelect);
inline void call_below_select(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                              torch::jit::Stack* stack) {
  op.redispatchBoxed(keys & below_select, stack);
}
inline void record_stream_below_select(c10::DispatchKeySet keys, at::Tensor& tensor,
                                       c10::Stream stream) {
  at::_ops::record_stream::redispatch(keys & below_select, tensor, stream);
}

// Whether something watches this storage without owning it, as CUDA graph trees do their outputs.
inline bool is_weakly_referenced(const c10::Storage& storage) {
  using Pointer = c10::intrusive_ptr<c10::StorageImpl>;
  return Pointer::reclaim_copy(storage.unsafeGetStorageImpl()).weak_use_count() > 1;
}

// While this guard lives, nothing counts versions or minds a tensor from inference mode.
using Unversioned = at::AutoDispatchBelowADInplaceOrView;

// While this guard lives, this thread's tensors are ordinary ones, and nothing records what is done
// with them: not autograd, inference mode, torch.func, the tracer or a dispatch mode of the
// script's.
class NoModesGuard {
 public:
  NoModesGuard() { Modes::set_state({}); }
  ~NoModesGuard() { Modes::set_state(std::move(modes_)); }

 private:
  using Modes = c10::impl::TorchDispatchModeTLS;
  using Key = c10::DispatchKey;

  c10::InferenceMode inference_{false};
  c10::NoGradGuard no_grad_;
  c10::impl::ExcludeDispatchKeyGuard transforms_{c10::DispatchKeySet{
      Key::FuncTorchDynamicLayerFrontMode, Key::FuncTorchDynamicLayerBackMode, Key::Tracer}};
  Modes modes_ = Modes::get_state();
};

// Autograd, whose word for one backward is a graph task.

using torch::autograd::Engine;
using torch::autograd::get_current_graph_task_id;
using torch::autograd::get_current_graph_task_keep_graph;
using torch::autograd::get_current_graph_task_nodes_in_graph;
using torch::autograd::get_current_node;
using torch::autograd::Node;
using torch::autograd::impl::grad_accumulator;
// Thread-local objects, which autograd copies from the caller of a backward to whichever thread
// runs a node.
using BackwardLocals = at::impl::ThreadLocalPythonObjects;

// A torch.autograd.Function of Python's or of an extension's. torch does not export their classes.
inline bool is_custom(const Node& node) {
  const std::string_view type = typeid(node).name();
  return type.find("PyNode") != type.npos || type.find("CppNode") != type.npos;
}

// False if the running backward is only for other tensors than the node's: autograd.grad, or
// backward(inputs=). Autograd makes the table only for such a backward.
inline bool is_wanted(Node& node) {
  const auto* table = torch::autograd::get_current_graph_task_exec_info();
  if (table == nullptr || table->empty()) return true;
  const auto found = table->find(&node);
  return found != table->end() && found->second.needed_;
}

inline bool in_dispatch_mode() { return c10::impl::TorchDispatchModeTLS::stack_len() > 0; }

// Whether this process has ever set hooks for saved tensors, as a non-reentrant checkpoint does. A
// node does not show such hooks. But torch ignores its stack of them until the first has been set,
// so this function puts a dummy on the stack, and asks torch for it.
inline bool has_used_saved_tensor_hooks() {
  using Hooks = at::SavedTensorDefaultHooks;
  if (!Hooks::get_tls_state().stack.empty()) return true;
  const auto state = Hooks::get_tls_state();
  at::impl::SavedTensorDefaultHooksTLS probe;
  probe.stack.emplace(c10::SafePyObject(nullptr, nullptr), c10::SafePyObject(nullptr, nullptr));
  Hooks::set_tls_state(probe);
  const bool used = Hooks::get_hooks().has_value();
  Hooks::set_tls_state(state);
  return used;
}

// An accumulator remembers its parameter's shape, and whatever keeps it alive makes the parameter
// unusable once `.data` has resized it. If that has happened, this gives the parameter a new
// accumulator.
inline void renew_accumulator(const at::Tensor& parameter) {
  const auto node = torch::autograd::impl::try_get_grad_accumulator(parameter);
  if (!node || node->input_metadata(0).is_same_shape(parameter)) return;
  using None = decltype(torch::autograd::AutogradMeta::grad_accumulator_);
  torch::autograd::impl::set_grad_accumulator(parameter, None(decltype(node)()));
}

// The hooks on autograd's nodes. Autograd's threads call them, and an exception there fails the
// backward. brigade's hooks leave the gradients as they are.

using Gradients = torch::autograd::variable_list;

template <class Base>
struct OwnHook : Base {
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs&) const override {
    throw UsageError(
        "brigade does not support compiled autograd, which cannot trace the hooks that hand "
        "gradients over. Turn torch._dynamo.config.compiled_autograd off: torch.compile works "
        "without it.");
  }
};

struct PreHook final : OwnHook<torch::autograd::FunctionPreHook> {
  Gradients operator()(const Gradients& gradients) override {
    function();
    return gradients;
  }
  std::function<void()> function;
};

struct PostHook final : OwnHook<torch::autograd::FunctionPostHook> {
  Gradients operator()(const Gradients& outputs, const Gradients& inputs) override {
    function(inputs);
    return outputs;
  }
  std::function<void(const Gradients&)> function;  // is given the node's inputs
  std::function<bool()> is_active;                 // see HookPair::has_active_neighbour()
};

// The node owns the hook that these two return.
inline PreHook* add_pre_hook(Node& node, std::function<void()> function) {
  auto* hook = new PreHook;
  hook->function = std::move(function);
  node.add_pre_hook(std::unique_ptr<PreHook>(hook));
  return hook;
}
inline PostHook* add_post_hook(Node& node, std::function<void(const Gradients&)> function) {
  auto* hook = new PostHook;
  hook->function = std::move(function);
  node.add_post_hook(std::unique_ptr<PostHook>(hook));
  return hook;
}

// Whether a hook that is not brigade's sees the node's inputs before the node runs, or after.
inline bool has_foreign_pre_hooks(Node& node) {
  const auto is_own = [](const auto& hook) { return dynamic_cast<PreHook*>(hook.get()); };
  return !node.tensor_pre_hooks().empty() || !std::ranges::all_of(node.pre_hooks(), is_own);
}
inline bool has_foreign_post_hooks(Node& node) {
  const auto is_own = [](const auto& hook) { return dynamic_cast<PostHook*>(hook.get()); };
  return !std::ranges::all_of(node.post_hooks(), is_own);
}
inline bool has_foreign_hooks(Node& node) {
  return has_foreign_pre_hooks(node) || has_foreign_post_hooks(node) ||
         node.tensor_post_acc_grad_hooks();
}

// A hook before a node and a hook after it. The pair keeps the node alive, and its destructor takes
// both hooks off.
class HookPair {
 public:
  // A shared_ptr or an intrusive_ptr, by torch's version.
  using NodePtr = decltype(grad_accumulator(std::declval<at::Tensor>()));

  HookPair(NodePtr node, std::function<void()> before, std::function<void(const Gradients&)> after,
           std::function<bool()> is_active)
      : node_(std::move(node)),
        before_(add_pre_hook(*node_, std::move(before))),
        after_(add_post_hook(*node_, std::move(after))) {
    after_->is_active = std::move(is_active);
  }
  HookPair(const HookPair&) = delete;
  ~HookPair() {
    std::erase_if(node_->pre_hooks(), [&](const auto& hook) { return hook.get() == before_; });
    std::erase_if(node_->post_hooks(), [&](const auto& hook) { return hook.get() == after_; });
  }

  Node& node() const { return *node_; }
  // Whether the node has another pair, whose `is_active` says yes.
  bool has_active_neighbour() const {
    return std::ranges::any_of(node_->post_hooks(), [&](const auto& hook) {
      const auto* other = hook.get() == after_ ? nullptr : dynamic_cast<PostHook*>(hook.get());
      return other != nullptr && other->is_active && other->is_active();
    });
  }

 private:
  const NodePtr node_;
  PreHook* const before_;
  PostHook* const after_;
};

}  // namespace brigade::internals
