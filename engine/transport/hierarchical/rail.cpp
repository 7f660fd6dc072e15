#include "transport/hierarchical/rail.h"

#include <brigade/error.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "device/host.h"

namespace brigade::hierarchical {
namespace {

constexpr std::size_t most_reason_bytes = 512;

}  // namespace

// The data follows it, or the reason.
struct Rail::Notice {
  enum class State : std::uint64_t { ready, mismatched, failed };  // NOLINT(performance-enum-size)

  Header header{};
  State state{};
};

// A host that gives up closes its connections, just after it has said why.
class Rail::Listening final : public Request {
 public:
  Listening(const Rail& rail, Request& request, const Header& header)
      : rail_(rail), request_(request), header_(header) {}

  bool done() override {
    try {
      return request_.done();
    } catch (const PeerError&) {
      for (int which = 0; which < inboxes; ++which) {
        for (int host = 0; host < rail_.members_.size(); ++host) rail_.heed(which, host, header_);
      }
      throw;
    }
  }
  bool sleep(Clock::duration limit) override { return request_.sleep(limit); }
  std::vector<int> missing() override { return request_.missing(); }

 private:
  const Rail& rail_;
  Request& request_;
  const Header& header_;
};

Rail::Rail(Membership members, std::unique_ptr<Network> network, std::size_t most_data)
    : members_(std::move(members)),
      box_bytes_(sizeof(Notice) +
                 std::max(network->can_cancel() ? most_data : 0, most_reason_bytes)),
      memory_(HostDevice({}).allocate(box_bytes_ * (inboxes + 1) * members_.size())),
      network_(std::move(network)) {
  while (network_->can_cancel() && expected_.size() < inboxes - 1) expect_notices();
}

// Gloo sends nothing until it has heard of the receive. So if the network can cancel a receive that
// is never met, receives are begun ahead, and the data goes inside the notice. They are two ahead,
// since a peer may open an operation and withdraw from it before this rank comes. On other networks
// the data follows the notice at once, and is received when that has been checked.
void Rail::open(const Waits& waits, std::span<const Transfer> sends,
                std::span<const Transfer> receives) {
  expect_notices();
  const int now = std::exchange(turn_, (turn_ + 1) % inboxes);
  const auto theirs = std::move(expected_.front());
  expected_.pop_front();
  const bool ahead = network_->can_cancel();
  const auto ours = send_notices({waits.header}, ahead ? sends : sends.first(0));
  const auto following = network_->send(Tag::small, ahead ? sends.first(0) : sends);
  finish(*theirs, waits, WaitKind::arrival);

  try {
    for (int host = 0; host < members_.size(); ++host) {
      if (host == members_.rank) continue;
      heed(now, host, waits.header);
      check_headers(members_, waits.header, host,
                    reinterpret_cast<Notice*>(box(now, host))->header);
    }
  } catch (const MismatchError&) {  // the others need this header to see that too
    deliver(*ours);
    throw;
  }
  if (ahead) {
    for (const auto& [host, data, bytes] : receives) {
      std::memcpy(const_cast<std::byte*>(data), box(now, host) + sizeof(Notice), bytes);
    }
  } else {
    finish(*network_->receive(Tag::small, receives), waits);
  }
  finish(*following, waits);
  finish(*ours, waits);
}

void Rail::heed(int which, int host, const Header& header) const {
  const auto state = reinterpret_cast<Notice*>(box(which, host))->state;
  if (state == Notice::State::ready) return;
  const auto* text = reinterpret_cast<const char*>(box(which, host) + sizeof(Notice));
  const std::string reason(text, strnlen(text, most_reason_bytes));
  if (state == Notice::State::mismatched) throw MismatchError(reason);
  throw PeerError(members_.describe_stall(describe(header),
                                          cat(members_.describe(host), " gave up: ", reason)));
}

void Rail::withdraw(const std::exception_ptr& error) {
  using enum Notice::State;
  const std::string reason = message_of(error).substr(0, most_reason_bytes - 1);
  std::vector<Transfer> reasons;
  for (int host = 0; host < members_.size(); ++host) {
    reasons.push_back(
        {host, reinterpret_cast<const std::byte*>(reason.c_str()), reason.size() + 1});
  }
  deliver(*send_notices({.state = is_a<MismatchError>(error) ? mismatched : failed}, reasons));
}

// A failure here must not hide the one that the other hosts are being told of.
void Rail::deliver(Request& notices) const {
  try {
    Fault own;
    wait_for(
        notices, WaitKind::arrival, [](auto) { return "they did not answer"; }, {grace}, own);
  } catch (const Error& unheard) {
    members_.log.debug("the other hosts were not told of a failure: ", unheard.what());
  }
}

void Rail::finish(Request& request, const Waits& waits, WaitKind kind) const {
  const auto timeout_message = [&](std::span<const int> missing) {
    return describe_timeout(members_, waits.header, missing);
  };
  Listening listening(*this, request, waits.header);
  wait_for(listening, kind, timeout_message, waits.policy, waits.fault);
}

std::byte* Rail::box(int which, int host) const {
  return memory_.get() + (which * members_.size() + host) * box_bytes_;
}

void Rail::expect_notices() {
  const int which = (turn_ + static_cast<int>(expected_.size())) % inboxes;
  std::vector<Transfer> notices;
  for (int host = 0; host < members_.size(); ++host) {
    if (host != members_.rank) notices.push_back({host, box(which, host), box_bytes_});
  }
  expected_.push_back(network_->receive(Tag::notice, notices));
}

std::unique_ptr<Request> Rail::send_notices(const Notice& notice, std::span<const Transfer> data) {
  std::vector<Transfer> notices;
  for (int host = 0; host < members_.size(); ++host) {
    notices.push_back({host, box(outbox, host), sizeof notice});
    std::memcpy(box(outbox, host), &notice, sizeof notice);
  }
  for (const auto& [host, source, bytes] : data) {
    std::memcpy(box(outbox, host) + sizeof notice, source, bytes);
    notices[host].bytes += bytes;
  }
  notices.erase(notices.begin() + members_.rank);
  return network_->send(Tag::notice, notices);
}

}  // namespace brigade::hierarchical
