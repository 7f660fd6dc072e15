#include "transport/nccl/transport.h"

#include <brigade/error.h>

#include <map>
#include <utility>

#include "device/cuda/runtime.h"
#include "transport/nccl/self_check.h"
#include "transport/nccl/wire.h"
#include "transport/staged/transport.h"

namespace brigade::nccl {
namespace {

using Fields = std::vector<std::string>;

// Runs `step` on every rank and gathers what it returns. If it throws anywhere, so do all, with the
// cause: a rank's own error comes before those of the ranks that were left waiting for it.
std::vector<Fields> together(const Membership& members, const AllGather& all_gather,
                             const std::function<Fields()>& step) {
  Fields mine;
  try {
    mine = step();
    mine.emplace_back();
  } catch (const Error& error) {
    const auto caught = std::current_exception();
    mine = {error.what(),
            is_a<PeerError>(caught) || is_a<TimeoutError>(caught) ? "waited" : "failed"};
  }
  std::vector<Fields> all;
  for (const std::string& text : all_gather(join_fields(mine))) all.push_back(split_fields(text));
  for (const char* outcome : {"failed", "waited"}) {
    for (int rank = 0; rank < members.size(); ++rank) {
      if (all[rank].back() == outcome) throw Error(cat(members.describe(rank), ": ", all[rank][0]));
    }
  }
  return all;
}

enum Field : std::uint8_t { uuid, host_id, version, unique_id };

// NCCL would refuse too, but with no word of the cure. Ranks that it is told are on different hosts
// may share a card, which is how two ranks are tested on one.
void require_compatible(const Membership& members, const std::vector<Fields>& all) {
  std::map<std::pair<std::string, std::string>, int> owners;
  for (int rank = 0; rank < members.size(); ++rank) {
    const auto [owner, fresh] = owners.try_emplace({all[rank][uuid], all[rank][host_id]}, rank);
    if (!fresh) {
      throw UsageError(cat(members.describe(owner->second), " and ", members.describe(rank),
                           " are on the same card, ", all[rank][uuid],
                           ". Start no more ranks on a ",
                           "host than it has GPUs, and give each rank the GPU of its local rank."));
    }
    if (all[rank][version] != all[0][version]) {
      throw MismatchError(cat(members.describe(0), " has NCCL ", all[0][version], ", but ",
                              members.describe(rank), " has ", all[rank][version],
                              ". Install the same version on every host."));
    }
  }
}

}  // namespace

std::unique_ptr<Transport> make_transport(const Group& group, DeviceId device, std::size_t largest,
                                          const AllGather& all_gather) {
  const Membership& members = group.members;
  std::shared_ptr<cuda::Gpu> gpu;
  std::unique_ptr<Transport> transport;
  NcclWire* wire = nullptr;
  ncclUniqueId id{};
  const auto all = together(members, all_gather, [&] {
    gpu = std::make_shared<cuda::Gpu>(device.index, members.wait_policy, group.gpu_allocator);
    const Library library = Library::load();
    auto made = std::make_unique<NcclWire>(group, gpu, library);
    wire = made.get();
    transport = make_staged_transport(std::move(made), group.scratch_bytes);
    const cuda::Current current(device.index);
    const ncclResult_t result = members.rank == 0 ? library.get_unique_id(&id) : ncclSuccess;
    if (result != ncclSuccess) {
      throw Error(cat("NCCL cannot start: ", library.get_error_string(result), ". If it finds no ",
                      "network, name one in NCCL_SOCKET_IFNAME; NCCL_DEBUG=WARN shows more."));
    }
    return Fields{cuda::uuid_of(device.index), environment_variable("NCCL_HOSTID").value_or(""),
                  library.version, std::string(id.internal, members.rank == 0 ? sizeof id : 0)};
  });
  require_compatible(members, all);
  all[0][unique_id].copy(id.internal, sizeof id);

  together(members, all_gather, [&] {
    std::string failure;
    try {
      wire->connect(group, id);
      failure = self_check(*transport, *gpu, group, largest);
    } catch (const std::exception&) {
      transport->abort(std::current_exception());  // which tells the peers that wait in NCCL
      throw;
    }
    if (failure.empty()) return Fields{};
    throw Error(cat("the self-check of ", name_of(device), " failed: ", failure,
                    ". Training there would be wrong. Suspect the card, its driver or the network, "
                    "and run scripts/gpu-check."));
  });
  return transport;
}

}  // namespace brigade::nccl
