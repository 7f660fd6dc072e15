#include "torch/backend/links.h"

#include <map>
#include <utility>

#include "core/caller.h"
#include "core/process.h"
#include "torch/backend/watched_network.h"
#include "torch/gloo_network.h"
#include "torch/internals.h"

namespace brigade::backend {
namespace {

// As a transport's trace spells it.
const char* traced_name(const char* name) {
  const std::map<std::string_view, OpKind> kinds{{"all_reduce", OpKind::allreduce},
                                                 {"all_gather", OpKind::allgather},
                                                 {"reduce_scatter", OpKind::reduce_scatter}};
  return kinds.contains(name) ? call_of(Header(kinds.at(name), 0)).operation : name;
}

// The trace matches op logs by the order of their opening. So the backend's, which a worker may
// open, are counted apart from those of the wrappers.
Membership own_members(const Group& group, const WaitPolicy& wait_policy) {
  Group copy = group;
  copy.watch_within(group);
  copy.members.wait_policy = wait_policy;
  return copy.members;
}

}  // namespace

Links::Links(const Group& group, const WaitPolicy& wait_policy, const TorchStore& store,
             const c10::intrusive_ptr<c10d::Backend::Options>& nccl_options, const Links* parent)
    : members(own_members(group, wait_policy)),
      nccl((parent != nullptr ? parent->nccl != nullptr : Nccl::is_available())
               ? std::make_unique<Nccl>(store, members, nccl_options)
               : nullptr),
      gloo(owned_by_this_process(std::make_unique<const Gloo>(
          store, members, members.watch->key(), parent != nullptr ? parent->gloo.get() : nullptr))),
      group_(std::make_shared<Group>(group)) {}

void Links::run(const Operation& operation) {
  fault.check();
  if (operation.on_gloo) return operation.on_gloo(**gloo, operation.timeout);
  const Blocked blocked(!operation.has_own_timeout);
  if (!channel_) {
    std::string detail;
    trace::Call first = call_of(operation, detail);
    first.operation = traced_name(operation.name());
    connect(first, operation.timeout);
  }
  const internals::Unversioned unversioned;
  Staging staging(operation.inputs, operation.outputs, operation.access);
  Collectives collectives(*channel_, *gloo, gloo_log, fault, operation.name(), operation.timeout);
  try {
    operation.on_host(collectives, staging);
  } catch (const std::exception&) {
    // A network that has failed has hung up, so sends and receives must fail too.
    if (channel_->error() && !channel_->is_on_one_host()) fault.set(channel_->error());
    throw;
  }
  staging.copy_back();
}

void Links::connect(const trace::Call& call, std::chrono::milliseconds timeout) {
  try {
    opening_log_.record(call, [&] { open(timeout); });
  } catch (const std::exception&) {
    fault.set(lasting(std::current_exception()));
    gloo->hang_up();
    throw;
  }
  members.log.info("group \"", members.name, "\" moves host tensors through ",
                   channel_->is_on_one_host() ? "shared memory" : channel_->host().name());
}

// The ranks meet over Gloo, since the store's server may have ended by now.
void Links::open(std::chrono::milliseconds timeout) {
  group_->members = members;
  group_->members.wait_policy = members.wait_policy.checking([this] { fault.check(); });
  Membership meeting = group_->members;
  meeting.wait_policy.timeout = timeout;
  group_->rendezvous = network_rendezvous(gloo_network(gloo, first_ranks(members.size())), meeting);
  group_->connect_gloo = [this](Group& /*group*/, std::span<const int> part) {
    return gloo_network(gloo, {part.begin(), part.end()});
  };
  // BRIGADE_TRANSPORT=mpi is a demand on the buckets. A job that has no MPI can still start.
  if (!group_->connect_mpi) {
    group_->connect_mpi = group_->connect_gloo;
  } else {
    group_->connect_mpi = [this, connect = group_->connect_mpi](Group& group, auto part) {
      return watched_by_gloo(connect(group, part), gloo, {part.begin(), part.end()}, members);
    };
  }

  auto channel = std::make_unique<Channel>(group_, /*quiet=*/true);
  const std::lock_guard lock(mutex_);
  channel_ = std::move(channel);
  fault.check();
}

void Links::abort(const std::exception_ptr& error) {
  fault.set(error);
  {
    const std::lock_guard lock(mutex_);
    if (channel_) channel_->abort(error);
  }
  if (const auto open = nccl ? nccl->if_open() : nullptr) {
    abort_together({open.get()}, {});  // which has a deadline
  }
}

}  // namespace brigade::backend
