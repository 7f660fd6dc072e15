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

bool is_mismatch(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const MismatchError&) {
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

}  // namespace

struct Rail::Notice {
  enum class State : std::uint8_t { ready, ready_with_root, mismatched, failed };

  Header header{};
  int ranks = 0;
  State state{};
  std::array<char, 443> reason{};
};

Rail::Rail(Membership members, shm::Pipeline& neighbours, std::size_t most_gathered,
           HostDevice& device, std::unique_ptr<Network> network)
    : members_(std::move(members)),
      neighbours_(neighbours),
      most_gathered_(most_gathered),
      device_(device),
      network_(std::move(network)),
      sizes_(members_.size(), neighbours.members().size()) {}

// A long wait on the network also ends if this rank is aborted, or one of its host's fails.
WaitPolicy Rail::watchful() {
  return {.timeout = members_.wait_policy.timeout + grace,
          .interrupt =
              [this] {
                device_.fault().check();
                neighbours_.check_alive(header_);
              },
          .explain = members_.wait_policy.explain,
          .beside_compute = true};
}

int Rail::announce(const Header& header, bool has_root) {
  using enum Notice::State;
  header_ = header;
  header_.sequence = next_sequence_++;
  const auto notices =
      exchange({header_, sizes_[host()], has_root ? ready_with_root : ready}, watchful());

  int root = -1;
  for (int other = 0; other < hosts(); ++other) {
    const Notice& notice = notices[other];
    if (notice.state == mismatched) throw MismatchError(notice.reason.data());
    if (notice.state == failed) {
      throw PeerError(cat(members_.describe(host()), " is in ", describe(header_), " of group \"",
                          members_.name, "\", but ", members_.describe(other),
                          " gave up: ", notice.reason.data()));
    }
    check_headers(members_, header_, other, notice.header);
    if (notice.state == ready_with_root) root = other;
    sizes_[other] = notice.ranks;
  }
  return root;
}

void Rail::withdraw(const std::exception_ptr& error) {
  Notice notice{.state = is_mismatch(error) ? Notice::State::mismatched : Notice::State::failed};
  message_of(error).copy(notice.reason.data(), notice.reason.size() - 1);
  try {
    exchange(notice, {grace});
  } catch (const Error& unheard) {
    members_.log.debug("the other hosts were not told of a failure: ", unheard.what());
  }
}

std::span<const Rail::Notice> Rail::exchange(Notice mine, const WaitPolicy& wait_policy) {
  auto* notices = reinterpret_cast<Notice*>(stage(hosts() * sizeof mine));
  notices[host()] = mine;
  finish(*network_->all_gather(notices, sizeof mine), WaitKind::arrival, wait_policy);
  return {notices, sizes_.size()};
}

void Rail::broadcast(void* data, std::size_t bytes, int root) {
  constexpr std::size_t most = 4 << 20;
  for (std::size_t done = 0; done < bytes; done += most) {
    const std::size_t size = std::min(most, bytes - done);
    std::byte* piece = static_cast<std::byte*>(data) + done;
    std::byte* buffer = stage(size);
    if (host() == root) std::memcpy(buffer, piece, size);
    finish(*network_->broadcast(buffer, size, root));
    if (host() != root) std::memcpy(piece, buffer, size);
  }
}

void Rail::allreduce_or(std::span<std::uint8_t> flags) {
  bitwise_or(
      *network_, members_, flags, most_gathered_, [this](std::size_t n) { return stage(n); },
      [this](Request& request) { finish(request); });
}

std::byte* Rail::stage(std::size_t bytes) {
  if (!stage_ || bytes > stage_bytes_) {
    stage_ = device_.allocate(bytes);
    stage_bytes_ = bytes;
  }
  return stage_.get();
}

void Rail::finish(Request& request) { finish(request, WaitKind::transfer, watchful()); }

// The transport chooses the error that becomes the device's fault, so a failure here must not.
void Rail::finish(Request& request, WaitKind kind, const WaitPolicy& wait_policy) {
  const auto timeout_message = [&](std::span<const int> missing) {
    return describe_timeout(members_, header_, missing);
  };
  Fault own;
  wait_for(request, kind, timeout_message, wait_policy, own);
}

}  // namespace brigade::hierarchical
