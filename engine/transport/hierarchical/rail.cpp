#include "transport/hierarchical/rail.h"

#include <brigade/error.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

namespace brigade::hierarchical {
namespace {

// A host that times out on one of its own ranks can name that rank, where the others could name
// only the host. So they give it this much longer to say so.
constexpr std::chrono::seconds grace{1};

// What a host says as an operation opens.
struct Notice {
  enum class State : std::uint8_t { ready, ready_with_root, mismatched, failed };

  Header header{};
  int ranks = 0;
  State state{};
  std::array<char, 443> reason{};
};

Membership watching(Membership members, const shm::Pipeline& neighbours, const HostOpTracker& ops) {
  members.wait_policy.timeout += grace;
  members.wait_policy.interrupt = [&] { neighbours.check_alive(ops.running()); };
  members.wait_policy.beside_compute = true;
  return members;
}

}  // namespace

Rail::Rail(const Membership& members, const shm::Pipeline& neighbours, HostOpTracker& ops,
           std::unique_ptr<Network> network, std::size_t most_gathered)
    : BlockingNetwork(watching(members, neighbours, ops), ops, std::move(network), most_gathered),
      sizes_(members.size(), neighbours.members().size()) {}

int Rail::announce(bool has_root) {
  using enum Notice::State;
  const Header& header = ops_.running();
  const auto notices = meet(Notice{header, sizes_[host()], has_root ? ready_with_root : ready});
  int root = -1;
  for (int other = 0; other < hosts(); ++other) {
    const Notice& notice = notices[other];
    if (notice.state == mismatched) throw MismatchError(notice.reason.data());
    if (notice.state == failed) {
      throw PeerError(members_.describe_stall(
          describe(header), cat(members_.describe(other), " gave up: ", notice.reason.data())));
    }
    check_headers(members_, header, other, notice.header);
    if (notice.state == ready_with_root) root = other;
    sizes_[other] = notice.ranks;
  }
  return root;
}

// A failure here must not become the device's fault, where it would hide `error`.
void Rail::withdraw(const std::exception_ptr& error) {
  using enum Notice::State;
  Notice notice{.state = is_a<MismatchError>(error) ? mismatched : failed};
  message_of(error).copy(notice.reason.data(), notice.reason.size() - 1);
  try {
    Fault own;
    wait_for(
        *start_gather(&notice, sizeof notice), WaitKind::arrival,
        [](auto) { return "they did not answer"; }, {grace}, own);
  } catch (const Error& unheard) {
    members_.log.debug("the other hosts were not told of a failure: ", unheard.what());
  }
}

// A rank knows only who is on its own host, so each block travels behind the number of its rank.
void Rail::gather_hosts(std::byte* blocks, std::size_t block_bytes, std::span<const int> ranks) {
  const std::size_t entry_bytes = sizeof(int) + block_bytes;
  const std::size_t host_bytes = std::ranges::max(sizes_) * entry_bytes;
  std::vector<std::byte> entries(hosts() * host_bytes);
  const auto entry = [&](int host, int i) { return &entries[host * host_bytes + i * entry_bytes]; };
  for (int i = 0; i < sizes_[host()]; ++i) {
    std::memcpy(entry(host(), i), &ranks[i], sizeof(int));
    std::copy_n(blocks + ranks[i] * block_bytes, block_bytes, entry(host(), i) + sizeof(int));
  }
  all_gather(entries.data(), host_bytes);
  for (int other = 0; other < hosts(); ++other) {
    for (int i = 0, rank = 0; i < sizes_[other]; ++i) {
      std::memcpy(&rank, entry(other, i), sizeof rank);
      std::copy_n(entry(other, i) + sizeof rank, block_bytes, blocks + rank * block_bytes);
    }
  }
}

}  // namespace brigade::hierarchical
