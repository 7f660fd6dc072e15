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

std::unique_ptr<Transport> open_host_transport(Group& group) {
  group.watch();
  const Membership& members = group.members;
  auto node = shm::connect(group, shm::Reach::many_hosts);
  if (!node || node->hosts > 1) return hierarchical::make_transport(group, std::move(node));
  if (group.environment.transport == TransportChoice::hierarchical) {
    throw UsageError(cat("BRIGADE_TRANSPORT=hierarchical needs several hosts, but the ranks of ",
                         "group \"", members.name, "\" are all on one. Leave it unset."));
  }
  return shm::make_transport(std::move(node));
}

std::string_view bytes_of(const std::vector<Header>& headers) {
  static_assert(std::has_unique_object_representations_v<Header>);
  return {reinterpret_cast<const char*>(headers.data()), headers.size() * sizeof(Header)};
}

}  // namespace

Channel::Channel(std::shared_ptr<Group> group)
    : group_(std::move(group)), host_(open_host_transport(*group_)) {
  members().log.info("host tensors of group \"", members().name, "\" (",
                     describe_ranks(members().global_ranks), ") go over ", host_->name());
}

Transport& Channel::transport(DeviceId device, [[maybe_unused]] std::size_t largest) {
  if (device.kind == DeviceId::Kind::host) return *host_;
  for (const auto& gpu : gpus_) {
    if (gpu->device().id() == device) return *gpu;
  }
#ifdef BRIGADE_HAS_CUDA
  auto gpu = nccl::make_transport(*group_, device, largest,
                                  [this](const std::string& mine) { return all_gather(mine); });
  members().log.info("GPU tensors of group \"", members().name, "\" go over ", gpu->name());
  const std::lock_guard lock(gpus_mutex_);
  return *gpus_.emplace_back(std::move(gpu));
#else
  throw UsageError(cat("a tensor is on ", name_of(device), ", but brigade was built without CUDA. ",
                       "Put the CUDA Toolkit's nvcc on PATH, and build it again."));
#endif
}

std::vector<std::string> Channel::all_gather(const std::string& mine) {
  std::string blocks;
  return all_gather_texts(members(), mine, blocks, [&](std::size_t bytes) {
    await(host_->all_gather(blocks.data(), bytes, host_->device().record(nullptr),
                            OpKind::allgather));
  });
}

std::string Channel::broadcast(std::string text, int root) {
  std::uint64_t size = text.size();
  await(host_->broadcast(&size, sizeof size, root, host_->device().record(nullptr)));
  text.resize(size);
  await(host_->broadcast(text.data(), size, root, host_->device().record(nullptr)));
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
  for (int rank = 0; rank < members().size(); ++rank) {
    const std::size_t count = all[rank].size() / sizeof(Header);
    for (std::size_t i = 0; i < std::min(count, digested_.size()); ++i) {
      Header theirs;
      std::memcpy(&theirs, &all[rank][i * sizeof theirs], sizeof theirs);
      check_headers(members(), digested_[i], rank, theirs);
    }
    if (count == digested_.size()) continue;
    throw MismatchError(cat("the ranks of group \"", members().name, "\" are out of step: ",
                            members().describe(members().rank), " queued ", digested_.size(),
                            " operations on its GPU, but ", members().describe(rank), " queued ",
                            count, ". Every rank must make the same calls in the same order."));
  }
}

void Channel::abort(const std::exception_ptr& error) {
  fault_.set(error);
  host_->abort(error);
  const std::lock_guard lock(gpus_mutex_);
  for (const auto& gpu : gpus_) gpu->abort(error);
}

void Channel::await(const EventPtr& event, Stream consumer) {
  try {
    event->block(consumer);
  } catch (const std::exception&) {
    abort(std::current_exception());
    throw;
  }
}

}  // namespace brigade
