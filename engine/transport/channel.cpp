#include "transport/channel.h"

#include <brigade/error.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "transport/hierarchical/transport.h"
#include "transport/nccl/transport.h"
#include "transport/shm/transport.h"

namespace brigade {
namespace {

std::unique_ptr<shm::Node> find_neighbours(Group& group) {
  group.watch();
  auto node = shm::connect(group);
  if (node && node->hosts == 1 && group.environment.transport == TransportChoice::hierarchical) {
    throw UsageError(cat("BRIGADE_TRANSPORT=hierarchical needs several hosts, but the ranks of ",
                         "group \"", group.members.name, "\" are all on one. Leave it unset."));
  }
  return node;
}

std::string_view bytes_of(const std::vector<Header>& headers) {
  static_assert(std::has_unique_object_representations_v<Header>);
  return {reinterpret_cast<const char*>(headers.data()), headers.size() * sizeof(Header)};
}

}  // namespace

Channel::Channel(std::shared_ptr<Group> group, bool quiet)
    : Channel(find_neighbours(*group), group) {
  if (quiet) return;
  members_.log.info("host tensors of group \"", members_.name, "\" (",
                    describe_ranks(members_.global_ranks), ") go over ", host_->name());
}

Channel::Channel(std::unique_ptr<shm::Node> node, const std::shared_ptr<Group>& group)
    : group_(group),
      node_(std::move(node)),
      host_(is_on_one_host() ? shm::make_transport(*node_)
                             : hierarchical::make_transport(*group_, node_.get())) {
  const std::lock_guard lock(generation_->mutex_);
  generation_->check();
  generation_->channels_.insert(this);
}

Channel::~Channel() {
  const std::lock_guard lock(generation_->mutex_);
  generation_->channels_.erase(this);
}

void Generation::abort(const std::exception_ptr& error) {
  fault_.set(error);
  const std::lock_guard lock(mutex_);
  for (Channel* channel : channels_) channel->abort(error);
}

Transport& Channel::transport(DeviceId device, [[maybe_unused]] std::size_t largest) {
  if (device.kind == DeviceId::Kind::host) return *host_;
  for (const auto& gpu : gpus_) {
    if (gpu->device().id() == device) return *gpu;
  }
#ifdef BRIGADE_HAS_CUDA
  check();
  auto gpu = nccl::make_transport(*group_, device, largest,
                                  [this](const std::string& mine) { return all_gather(mine); });
  members_.log.info("GPU tensors of group \"", members_.name, "\" go over ", gpu->name());
  const std::lock_guard lock(mutex_);
  return *gpus_.emplace_back(std::move(gpu));
#else
  throw UsageError(cat("a tensor is on ", name_of(device), ", but brigade was built without CUDA. ",
                       "Put the CUDA Toolkit's nvcc on PATH, and build it again."));
#endif
}

Channel* Channel::within_host() {
  if (!node_ || node_->pipeline->members().size() == 1) return nullptr;
  if (is_on_one_host()) return this;
  if (!within_host_) {
    const auto host = std::make_shared<Group>(*group_);
    host->members = members_.part(node_->neighbours);
    host->collectives = nullptr;
    std::unique_ptr<Channel> made(new Channel(node_->as_group(host->members), host));
    const std::lock_guard lock(mutex_);
    within_host_ = std::move(made);
  }
  // No round closes there, so nothing would compare these headers, or ever drop them.
  for (const auto& gpu : within_host_->gpus_) gpu->ops().take_unchecked();
  return within_host_.get();
}

void Channel::run(const Header& header, Arrays arrays, Timeout timeout) {
  arrays.awaited = timeout ? WaitLimit(*timeout) : members_.wait_policy.timeout;
  guarded([&] { host_->run(header, std::move(arrays))->synchronize(timeout); });
}

void Channel::run(const Header& header, Arrays arrays, DeviceId device, Stream stream) {
  if (device.kind == DeviceId::Kind::host) return run(header, std::move(arrays));
  Transport& gpu = transport(device);
  arrays.pre = gpu.device().record(stream);
  guarded([&] { gpu.run(header, std::move(arrays))->block(stream); });
}

std::vector<std::string> Channel::all_gather(const std::string& mine) {
  std::string blocks;
  return all_gather_texts(members_, mine, blocks, [&](std::size_t bytes) {
    run({OpKind::allgather, bytes}, Arrays::all_gather(blocks.data(), bytes, members_));
  });
}

std::string Channel::broadcast(std::string text, int root) {
  const auto send = [&](void* data, std::size_t bytes) {
    run(broadcast_header(members_, bytes, root), Arrays::broadcast(data, bytes, root));
  };
  std::uint64_t size = text.size();
  send(&size, sizeof size);
  text.resize(size);
  send(text.data(), size);
  return text;
}

// A bit that differs between ranks ends up set in both words.
bool Channel::all_equal(const std::string& text) {
  std::array words{digest(text), ~digest(text)};
  allreduce_or<std::uint64_t>(words);
  return (words[0] & words[1]) == 0;
}

// The digest is a hash and its complement, as in all_equal().
void Channel::write_op_digest(Digest bytes) {
  digested_ = host_->ops().take_unchecked();
  for (const auto& gpu : gpus_)
    std::ranges::copy(gpu->ops().take_unchecked(), std::back_inserter(digested_));
  const std::uint64_t hash = digest(bytes_of(digested_));
  const std::array words{hash, ~hash};
  std::memcpy(bytes.data(), words.data(), digest_bytes);
}

void Channel::check_op_digest(Digest combined) {
  std::array<std::uint64_t, 2> words{};
  std::memcpy(words.data(), combined.data(), digest_bytes);
  if ((words[0] & words[1]) == 0) return;

  const auto all = all_gather(std::string(bytes_of(digested_)));
  for (int rank = 0; rank < members_.size(); ++rank) {
    const std::size_t count = all[rank].size() / sizeof(Header);
    for (std::size_t i = 0; i < std::min(count, digested_.size()); ++i) {
      Header theirs;
      std::memcpy(&theirs, &all[rank][i * sizeof theirs], sizeof theirs);
      check_headers(members_, digested_[i], rank, theirs);
    }
    if (count == digested_.size()) continue;
    throw MismatchError(cat("the ranks of group \"", members_.name, "\" are out of step: ",
                            members_.describe(members_.rank), " queued ", digested_.size(),
                            " operations on its GPU, but ", members_.describe(rank), " queued ",
                            count, ". Every rank must make the same calls in the same order."));
  }
}

void Channel::abort(const std::exception_ptr& error) {
  fault_.set(lasting(error));
  host_->abort(fault_.error());
  const std::lock_guard lock(mutex_);
  for (const auto& gpu : gpus_) gpu->abort(fault_.error());
  if (within_host_) within_host_->abort(fault_.error());
}

}  // namespace brigade
