#include "torch/backend/backend.h"

#include <ATen/MemoryOverlap.h>
#include <brigade/error.h>

#include <algorithm>
#include <utility>

#include "core/caller.h"
#include "core/process.h"
#include "torch/backend/gpu_work.h"
#include "torch/backend/links.h"
#include "torch/backend/work.h"
#include "torch/gil.h"
#include "torch/group.h"

namespace brigade::backend {
namespace {

c10::intrusive_ptr<Backend::Options> nccl_part(
    const c10::intrusive_ptr<Backend::Options>& options) {
  if (const auto* ours = dynamic_cast<const BackendOptions*>(options.get())) return ours->nccl;
  if (!options || options->backend == "nccl") return options;
  throw UsageError(
      cat("pg_options are for ", options->backend, ", but the brigade backend takes only NCCL's."));
}

// The device of the operation's tensors, which must be ones that can be moved.
at::Device check_tensors(const Operation& operation) {
  std::optional<at::Device> device;
  const auto check = [&](const at::Tensor& tensor) {
    if (!device) device = tensor.device();
    if (tensor.device() != *device) {
      throw UsageError(cat(operation.name(), " needs its tensors on one device, but has some on ",
                           *device, " and some on ", tensor.device(), "."));
    }
    const bool summed = tensor.is_sparse() && operation.type == c10d::OpType::_ALLREDUCE_SPARSE;
    if ((tensor.layout() != at::kStrided && !summed) || tensor.is_nested() ||
        tensor.is_quantized()) {
      throw UsageError(cat(operation.name(), " takes ordinary dense tensors, but was given a ",
                           tensor.is_nested() ? "nested" : tensor.toString(), " tensor."));
    }
  };
  std::for_each(operation.inputs.begin(), operation.inputs.end(), check);
  for (const auto& output : operation.outputs) {
    check(output);
    if (operation.access != Access::read && !output.is_sparse() &&
        at::has_internal_overlap(output) == at::MemOverlap::Yes) {
      throw UsageError(cat(operation.name(), " cannot write to a tensor whose elements share ",
                           "memory, as after expand(). Clone it first."));
    }
  }
  return device.value_or(operation.device);
}

// A work that the script keeps holds the queue, which must not keep the watchdog too.
std::shared_ptr<Queue> make_queue(const TorchStore& store, Membership members) {
  const auto key = std::exchange(members.watch, nullptr)->key();
  return std::make_shared<Queue>(members,
                                 trace::job_status_store(own_connection(store), key + "/order"));
}

}  // namespace

Backend::Backend(const TorchStore& store, std::shared_ptr<Group> group,
                 const c10::intrusive_ptr<Options>& options, Backend* parent)
    : c10d::Backend(group->members.rank, group->members.size()),
      nccl_options_(nccl_part(options)),
      group_(std::move(group)),
      queue_(make_queue(store, group_->past_abort(group_->members))) {
  // A long wait lets the queue tell the ranks that are held up.
  const auto wait_policy = group_->members.wait_policy.checking([weak = std::weak_ptr(queue_)] {
    if (const auto waiting = weak.lock()) waiting->still_waiting();
  });
  links_ = owned_by_this_process(
      std::make_unique<Links>(*group_, wait_policy, store, nccl_options_,
                              parent != nullptr ? parent->links_if_open().get() : nullptr));
  has_nccl_ = static_cast<bool>(links_->nccl);
}

void Backend::connect() {
  const Blocked blocked;
  links()->connect({"set-up meeting"}, timeout());
}

Backend::~Backend() {
  try {
    end(true);
  } catch (const std::exception& error) {
    group_->members.log.warning("group \"", group_->members.name,
                                "\" did not end cleanly: ", error.what());
  }
}

void Backend::meet() {
  group_->rendezvous->consult("", [](auto all) { return std::vector<std::string>(all.size()); });
}

c10::intrusive_ptr<c10d::Backend> Backend::nccl() {
  const auto links = links_if_open();
  return links && links->nccl ? links->nccl->if_open() : nullptr;
}

void Backend::extend_nccl_timeout(std::chrono::milliseconds by) {
  if (const auto open = links(); open->nccl) open->nccl->extend_timeout(by);
}

void Backend::end(bool with_nccl) {
  const WithoutGil released;
  const auto links = links_if_open();
  if (!links) return;
  try {
    queue_->close();
  } catch (const std::exception&) {  // Ctrl-C
    leave(true);
    throw;
  }
  if (const auto torchs = nccl(); torchs && with_nccl) torchs->shutdown();
  const std::lock_guard lock(mutex_);
  links_.reset();
}

void Backend::abort() {
  const WithoutGil released;
  if (!links_if_open()) return;
  group_->abort();
  leave(true);
}

void Backend::leave(bool failed) {
  if (!failed) return end(false);
  const WithoutGil released;
  const auto links = links_if_open();
  if (!links) return;
  queue_->abort(group_->abort_error());
  links->abort(group_->abort_error());
  queue_->close();
  const std::lock_guard lock(mutex_);
  links_.reset();
}

// A forked child leaves everything be.
std::shared_ptr<Links> Backend::links_if_open() {
  if (getpid() != process_) return nullptr;
  const std::lock_guard lock(mutex_);
  return links_;
}

std::shared_ptr<Links> Backend::links() {
  if (auto links = links_if_open()) return links;
  require_process(process_);
  throw UsageError(cat("group \"", group_->members.name, "\" was destroyed."));
}

c10::intrusive_ptr<Backend::Options> Backend::getBackendOptions() {
  auto options = c10::make_intrusive<BackendOptions>(timeout());
  options->nccl = nccl_options_;
  options->group_name = getGroupUid();
  const auto& ranks = group_->members.global_ranks;
  options->global_ranks_in_group.assign(ranks.begin(), ranks.end());
  return options;
}

void Backend::setTimeout(std::chrono::milliseconds timeout) {
  if (timeout.count() <= 0) throw UsageError("the timeout must be positive.");
  const auto open = links();
  group_->generation->timeout = timeout;
  if (open->nccl) open->nccl->configure([=](c10d::Backend& nccl) { nccl.setTimeout(timeout); });
}

void Backend::setGroupUid(const std::string& uid) {
  c10d::Backend::setGroupUid(uid);
  const auto open = links();
  if (open->nccl) open->nccl->configure([=](c10d::Backend& nccl) { nccl.setGroupUid(uid); });
}

void Backend::eagerConnectSingleDevice(at::Device device) {
  setBoundDeviceId(device);
  if (on_bound) on_bound(device);
  if (const auto open = links(); open->nccl) {
    const auto nccl = open->nccl->open(device, true);
    nccl->setBoundDeviceId(device);
    nccl->eagerConnectSingleDevice(device);
  }
}

// The part connects afresh, so unlike NCCL's split this needs nothing of the other ranks.
c10::intrusive_ptr<c10d::Backend> Backend::split(const TorchStore& store,
                                                 const std::vector<int>& ranks,
                                                 const c10::intrusive_ptr<Options>& options) {
  if (std::ranges::find(ranks, rank_) == ranks.end()) return {};
  const Membership part = group_->members.part(ranks);
  const WithoutGil released;
  auto group = make_group(options->group_name, part.rank, part.global_ranks, options->timeout);
  brigade::meet(*group, store, group_.get());
  return c10::make_intrusive<Backend>(store, std::move(group), options, this);
}

void Backend::startCoalescing() {
  const auto open = links();
  const std::lock_guard lock(mutex_);
  if (!batch_) batch_ = Batch{};
}

// torch aborts all groups within a batch of the default group's, so this may follow the end.
WorkPtr Backend::endCoalescing() {
  std::unique_lock lock(mutex_);
  auto batch = std::exchange(batch_, std::nullopt);
  lock.unlock();
  if (!batch) throw UsageError("endCoalescing was called without startCoalescing.");
  if (batch->on_nccl) {
    auto work =
        with_copies_back(links()->nccl->if_open()->endCoalescing(), std::move(batch->stagings), {});
    if (batch->works.empty()) return work;
    if (work) batch->works.push_back(std::move(work));
  }
  return c10::make_intrusive<BatchWork>(rank_, std::move(batch->works));
}

WorkPtr Backend::launch(Operation operation, const Delegate& delegate) {
  auto open = links();
  const auto device = check_tensors(operation);
  callers::enrol(group_->members.global_ranks[rank_]);
  if (operation.timeout.count() <= 0) operation.timeout = timeout();
  operation.has_own_timeout = operation.timeout != timeout();
  if (!c10d::isP2POp(operation.type)) ++sequence_;
  if (operation.type != c10d::OpType::BROADCAST) {
    for (const auto& tensor : operation.inputs.empty() ? operation.outputs : operation.inputs) {
      if (tensor.is_floating_point() || tensor.is_complex()) exchanged_ += tensor.numel();
    }
  }
  if (device.is_cuda() && open->nccl) {
    return launch_on_nccl(*open, *open->nccl->open(device), operation, delegate);
  }
  if (!device.is_cpu()) {
    throw UsageError(cat(operation.name(), " was given ", device.type(),
                         " tensors. The brigade backend ",
                         "takes CPU tensors, and CUDA tensors where torch has NCCL."));
  }
  // Only two ranks take part in a send, so it has no place in the order that all ranks share.
  auto work = !c10d::isP2POp(operation.type) ? launch_in_turn(std::move(open), std::move(operation))
                                             : launch_on_gloo(*open, operation, delegate);
  const std::lock_guard lock(mutex_);
  if (batch_) batch_->works.push_back(work);
  return work;
}

WorkPtr Backend::launch_on_gloo(Links& links, const Operation& operation,
                                const Delegate& delegate) {
  links.fault.check();
  Staging staging(operation.inputs, operation.outputs, operation.access);
  auto message = std::make_unique<Messages::Message>(links.gloo_messages, operation);
  auto part = message->start([&] { return delegate(**links.gloo, staging); });
  return c10::make_intrusive<MessageWork>(rank_, operation, std::move(part), std::move(staging),
                                          std::move(message));
}

WorkPtr Backend::launch_in_turn(std::shared_ptr<Links> links, Operation operation) {
  const bool waits = !operation.async;
  auto work = c10::make_intrusive<QueuedWork>(rank_, operation, sequence_);
  const WithoutGil released;
  work->start(
      queue_,
      [links = std::move(links), operation = std::move(operation)] { links->run(operation); },
      waits);
  if (waits) work->wait(kNoTimeout);
  return work;
}

WorkPtr Backend::launch_on_nccl(Links& links, c10d::Backend& nccl, const Operation& operation,
                                const Delegate& delegate) {
  // Only the handing over is recorded. From there on the operation is under torch's own watchdog.
  if (c10d::isP2POp(operation.type)) {
    const Messages::Message message(links.nccl_messages, operation);
  } else {
    std::string detail;
    links.nccl_log.record(call_of(operation, detail), [] {});
  }
  std::vector stagings{Staging(operation.inputs, operation.outputs, operation.access)};
  std::unique_lock lock(mutex_);
  if (batch_) {
    if (!std::exchange(batch_->on_nccl, true)) nccl.startCoalescing();
    batch_->stagings.push_back(stagings[0]);
    lock.unlock();
    return delegate(nccl, stagings[0]);
  }
  lock.unlock();
  auto work = delegate(nccl, stagings[0]);
  return with_copies_back(std::move(work), std::move(stagings), operation.outputs);
}

}  // namespace brigade::backend
