#include "transport/channel.h"

#include <brigade/error.h>

#include <array>
#include <utility>

#include "transport/shm/transport.h"
#include "transport/staged/host_wire.h"

namespace brigade {
namespace {

std::unique_ptr<Network> open_network(const Group& group) {
  const TransportChoice choice = group.environment.transport;
  if (choice != TransportChoice::gloo && group.connect_mpi) return group.connect_mpi();
  if (choice != TransportChoice::mpi && group.connect_gloo) return group.connect_gloo();
  if (choice == TransportChoice::mpi) {
    throw UsageError(
        "BRIGADE_TRANSPORT=mpi needs a job that mpirun started, and a brigade built with MPI.");
  }
  if (choice == TransportChoice::gloo) {
    throw UsageError("BRIGADE_TRANSPORT=gloo works only inside PyTorch.");
  }
  throw UsageError(cat("the ranks of group \"", group.members.name,
                       "\" do not share memory, and a store alone gives them no network. Make the "
                       "communicator with brigade::mpi_communicator."));
}

std::unique_ptr<Transport> open_host_transport(Group& group) {
  if (auto node = shm::connect(group)) return shm::make_transport(std::move(node));
  return make_network_transport(group, open_network(group));
}

// FNV-1a, which unlike std::hash is the same in every build.
std::uint64_t digest(const std::string& text) {
  std::uint64_t hash = 0xcbf29ce484222325;
  for (const char c : text) hash = (hash ^ static_cast<unsigned char>(c)) * 0x100000001b3;
  return hash;
}

}  // namespace

Channel::Channel(std::shared_ptr<Group> group)
    : group_(std::move(group)), host_(open_host_transport(*group_)) {
  members().log.info("host tensors of group \"", members().name, "\" (",
                     describe_ranks(members().global_ranks), ") go over ", host_->name());
}

Transport& Channel::transport(DeviceId device) {
  if (device.kind == DeviceId::Kind::host) return *host_;
  throw UsageError(
      cat("a tensor is on ", name_of(device), ", but brigade was built without CUDA."));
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
  agree<std::uint64_t>(words);
  return (words[0] & words[1]) == 0;
}

void Channel::abort(const std::exception_ptr& error) { host_->abort(error); }

// The operation uses the caller's stack, so it must be over however the wait ends.
void Channel::await(const EventPtr& event) {
  try {
    event->synchronize();
  } catch (const std::exception&) {
    abort(std::current_exception());
    throw;
  }
}

}  // namespace brigade
