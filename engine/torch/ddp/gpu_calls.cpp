#include "torch/ddp/gpu_calls.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <pthread.h>
#include <torch/library.h>

#include <deque>
#include <map>
#include <mutex>

#include "torch/ddp/graph.h"
#include "torch/ddp/leased.h"
#include "torch/ddp/tensors.h"

namespace brigade::ddp {
namespace {

using Values = c10::ArrayRef<c10::IValue>;

struct GroupOrder : LaunchOrder {
  // Only to record an event after asynchronous work, since torch does not show that work's stream.
  std::map<c10::DeviceIndex, c10::Stream> followers;
};

struct Observer {
  std::mutex mutex;
  std::map<const c10d::ProcessGroup*, std::weak_ptr<GroupOrder>> orders;
  CollectiveCounts counts;  // on GPUs
  CollectiveCounts all_counts;
  std::weak_ptr<void> marking;
  std::map<c10::DeviceIndex, std::deque<c10::Event>> marks;
  void (*announce)() = nullptr;
};
Observer& observer = *new Observer;  // collectives may come while the process ends

std::optional<c10::Device> first_device(Values values) {
  for (const c10::IValue& value : values) {
    if (value.isTensor() && value.toTensor().defined()) return value.toTensor().device();
    if (const auto found = value.isList() ? first_device(value.toListRef()) : std::nullopt) {
      return found;
    }
  }
  return std::nullopt;
}

template <class Class>
c10::intrusive_ptr<Class> find_object(Values values) {
  for (const c10::IValue& value : values) {
    if (value.isObject() &&
        *value.type() == *c10::getCustomClassType<c10::intrusive_ptr<Class>>()) {
      return value.toCustomClass<Class>();
    }
  }
  return {};
}

// Gloo takes CUDA tensors too, but moves them on the host.
bool runs_on_gpus(c10d::ProcessGroup& group) {
  const auto types = group.getDeviceTypes();
  return std::ranges::any_of(types, &c10::Device::is_cuda) &&
         group.getBackend(at::kCUDA)->getBackendName() != "gloo";
}

// A stream that is sure to come after the collective. NCCL returns no work for one that it has put
// on the current stream.
Stream stream_after(c10d::Work* work, GroupOrder& order, c10::Device gpu) {
  if (work == nullptr) return current_stream(device_id(gpu));
  std::unique_lock lock(observer.mutex);
  auto found = order.followers.find(gpu.index());
  if (found == order.followers.end()) {
    found = order.followers.emplace(gpu.index(), internals::pooled_cuda_stream(gpu)).first;
  }
  const c10::Stream follower = found->second;
  lock.unlock();
  const c10::StreamGuard guard(follower);
  internals::follow_future(*work);
  return follower.native_handle();
}

// Under the observer's lock. Only the first of those that remain can have been passed.
void drop_passed_marks(std::deque<c10::Event>& marks) {
  while (marks.size() > 1 && marks[1].query()) marks.pop_front();
}

void mark(c10::Device gpu) {
  constexpr std::size_t most_unexamined = 64;
  const std::lock_guard lock(observer.mutex);
  if (observer.marking.expired()) return;
  auto& marks = observer.marks[gpu.index()];
  if (marks.size() >= most_unexamined) drop_passed_marks(marks);
  marks.emplace_back(at::kCUDA).record(internals::cuda_stream_of(gpu));
}

void on_collective(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                   torch::jit::Stack* stack) {
  const Values arguments = torch::jit::last(*stack, op.schema().arguments().size());
  const auto gpu = first_device(arguments);
  const auto group = find_object<c10d::ProcessGroup>(arguments);
  if (!group) return internals::call_below_select(op, keys, stack);
  const auto count = [&](int calls) {
    const std::lock_guard lock(observer.mutex);
    observer.all_counts[group->getGroupName()] += calls;
  };
  const auto call = [&] {
    count(1);
    try {
      internals::call_below_select(op, keys, stack);
    } catch (const std::exception&) {
      count(-1);  // the peers may not have made it
      throw;
    }
  };
  if (!gpu || !gpu->is_cuda() || !runs_on_gpus(*group)) return call();

  std::unique_lock lock(observer.mutex);
  const auto known = observer.orders.find(group.get());
  const auto order = known != observer.orders.end() ? known->second.lock() : nullptr;
  ++observer.counts[group->getGroupName()];
  lock.unlock();
  if (inside_backward()) observer.announce();

  const DeviceId id = device_id(*gpu);
  const auto device = order ? order->device(id) : nullptr;
  // A CUDA graph cannot wait for what is outside it.
  const bool ordered = device && !device->is_capturing(current_stream(id));
  if (!ordered) return call();
  mark(*gpu);
  order->begin(id, current_stream(id));
  call();
  const auto work = find_object<c10d::Work>(torch::jit::last(*stack, op.schema().returns().size()));
  Stream after = stream_after(work.get(), *order, *gpu);
  order->end(id, after, device->record(after));
}

// NCCL keeps a message's memory by telling torch's allocator directly, which does not know buckets.
void on_message(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  c10::IValue& tensors = torch::jit::peek(*stack, 0, op.schema().arguments().size());
  std::vector<at::Tensor> safe = tensors.toTensorVector();
  for (at::Tensor& tensor : safe) {
    tensor = op.schema().name() == "c10d::send" ? safe_to_send(tensor) : safe_to_receive(tensor);
  }
  tensors = std::move(safe);
  internals::call_below_select(op, keys, stack);
}

bool takes_a_group(const c10::FunctionSchema& schema) {
  const auto type = c10::getCustomClassType<c10::intrusive_ptr<c10d::ProcessGroup>>();
  return std::ranges::any_of(schema.arguments(),
                             [&](const c10::Argument& each) { return *each.type() == *type; });
}

}  // namespace

// Every call passes BackendSelect, where these operators have no kernels of their own.
void observe_gpu_calls(void (*before_collective_in_backward)()) {
  static std::once_flag once;
  std::call_once(once, [&] {
    // A forked child may make collectives in groups of its own.
    const auto unlock = [] { observer.mutex.unlock(); };
    pthread_atfork([] { observer.mutex.lock(); }, unlock, unlock);
    observer.announce = before_collective_in_backward;
    auto* library = new torch::Library(torch::Library::IMPL, "c10d",
                                       c10::DispatchKey::BackendSelect, __FILE__, __LINE__);
    auto& dispatcher = c10::Dispatcher::singleton();
    for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
      const auto op = name.name.starts_with("c10d::") ? dispatcher.findSchema(name) : std::nullopt;
      if (!op || !takes_a_group(op->schema())) continue;
      const bool message = name.name == "c10d::send" || name.name.starts_with("c10d::recv");
      library->impl(c10::toString(name).c_str(),
                    message ? torch::CppFunction::makeFromBoxedFunction<on_message>()
                            : torch::CppFunction::makeFromBoxedFunction<on_collective>());
    }
  });
}

std::shared_ptr<LaunchOrder> launch_order_of(const c10d::ProcessGroup& group) {
  const std::lock_guard lock(observer.mutex);
  std::erase_if(observer.orders, [](const auto& entry) { return entry.second.expired(); });
  auto order = observer.orders[&group].lock();
  if (!order) observer.orders[&group] = order = std::make_shared<GroupOrder>();
  return order;
}

CollectiveCounts gpu_collectives() {
  const std::lock_guard lock(observer.mutex);
  return observer.counts;
}

CollectiveCounts all_collectives() {
  const std::lock_guard lock(observer.mutex);
  return observer.all_counts;
}

std::shared_ptr<void> mark_collectives() {
  const std::lock_guard lock(observer.mutex);
  auto marking = observer.marking.lock();
  if (!marking) observer.marking = marking = std::make_shared<char>();
  return marking;
}

void follow_last_mark(c10::Stream stream) {
  const std::lock_guard lock(observer.mutex);
  auto& marks = observer.marks[stream.device_index()];
  drop_passed_marks(marks);
  if (!marks.empty() && marks.front().query()) marks.front().block(stream);
}

}  // namespace brigade::ddp
