#include "transport/shm/fd_exchange.h"

#include <brigade/error.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>

#include "core/system.h"

namespace brigade::shm {
namespace {

struct SocketAddress {
  SocketAddress() = default;
  explicit SocketAddress(const std::string& name)
      : size(static_cast<socklen_t>(name_offset + name.size())) {
    name.copy(&address.sun_path[1], name.size());
  }

  sockaddr* get() { return reinterpret_cast<sockaddr*>(&address); }
  std::string name() const {
    return {&address.sun_path[1], size > name_offset ? size - name_offset : 0};
  }

  static constexpr std::size_t name_offset = offsetof(sockaddr_un, sun_path) + 1;
  sockaddr_un address{AF_UNIX, {}};
  socklen_t size = sizeof(sockaddr_un);
};

// A datagram of one byte, with room for a segment's descriptors and the sender's credentials.
struct Message {
  explicit Message(SocketAddress& peer) {
    header.msg_name = peer.get();
    header.msg_namelen = peer.size;
    header.msg_iov = &part;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }

  char byte = 0;
  iovec part{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(Segment::most_files * sizeof(int)) +
                                        CMSG_SPACE(sizeof(ucred))> control{};
  msghdr header{};
};

Descriptor open_socket() {
  Descriptor result(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (result.get() < 0) throw Error(cat("cannot open a local socket: ", describe_errno(errno)));
  return result;
}

}  // namespace

FdExchange::FdExchange() : socket_(open_socket()) {
  address_ = cat("brigade-", random_token(), random_token());
  SocketAddress own(address_);
  const int on = 1;
  if (setsockopt(socket_.get(), SOL_SOCKET, SO_PASSCRED, &on, sizeof on) != 0 ||
      bind(socket_.get(), own.get(), own.size) != 0) {
    throw Error(cat("cannot bind a local socket: ", describe_errno(errno)));
  }
}

void FdExchange::meet(Membership members, std::vector<std::string> addresses) {
  members_ = std::move(members);
  addresses_ = std::move(addresses);
  const Descriptor probe = open_socket();
  for (int rank = 0; rank < members_.size(); ++rank) {
    SocketAddress peer(addresses_[rank]);
    if (connect(probe.get(), peer.get(), peer.size) != 0) {
      throw Error(cat("cannot reach ", members_.describe(rank), " over a local socket (",
                      describe_errno(errno), "), as happens between network namespaces"));
    }
  }
}

Views FdExchange::exchange(const Segment& mine, std::size_t bytes) {
  Views views(members_.size());
  const auto missing = [&] {
    std::vector<int> ranks;
    for (int rank = 0; rank < members_.size(); ++rank) {
      if (rank != members_.rank && !views[rank]) ranks.push_back(rank);
    }
    return ranks;
  };
  // A socket queues few messages, so sending and receiving take turns.
  int next = 1;
  const auto finished = [&] {
    while (next < members_.size() && send((members_.rank + next) % members_.size(), mine)) ++next;
    while (receive(views, bytes)) {
    }
    return next == members_.size() && missing().empty();
  };
  const auto timeout_message = [&] {
    const auto late =
        missing().empty() ? std::vector{(members_.rank + next) % members_.size()} : missing();
    return cat(members_.describe(members_.rank), " is sharing memory with group \"", members_.name,
               "\", but ", members_.describe(late), " did not answer");
  };
  Fault fault;
  wait_until(finished, timeout_message, members_.meeting_policy(), fault);
  return views;
}

Views FdExchange::share(const Segment& mine, std::size_t bytes) {
  Views views = exchange(mine, bytes);
  views[members_.rank] = map_segment(mine, bytes);
  return views;
}

bool FdExchange::send(int rank, const Segment& segment) {
  SocketAddress peer(addresses_[rank]);
  Message message(peer);
  std::vector<int> numbers;
  for (const Descriptor& file : segment.files) numbers.push_back(file.get());
  const std::size_t bytes = numbers.size() * sizeof(int);
  message.header.msg_controllen = CMSG_SPACE(bytes);
  cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  rights->cmsg_len = CMSG_LEN(bytes);
  std::memcpy(CMSG_DATA(rights), numbers.data(), bytes);

  if (sendmsg(socket_.get(), &message.header, MSG_NOSIGNAL) >= 0) return true;
  if (errno == EAGAIN || errno == EINTR || errno == ETOOMANYREFS) return false;
  throw PeerError(cat(members_.describe(members_.rank), " cannot share memory with ",
                      members_.describe(rank), ", which may have died: ", describe_errno(errno)));
}

bool FdExchange::receive(std::span<std::shared_ptr<std::byte>> views, std::size_t bytes) {
  SocketAddress sender;
  Message message(sender);
  if (recvmsg(socket_.get(), &message.header, MSG_CMSG_CLOEXEC) < 0) return false;
  sender.size = message.header.msg_namelen;

  std::vector<Descriptor> files;
  ucred credentials{0, static_cast<uid_t>(-1), 0};
  for (cmsghdr* part = CMSG_FIRSTHDR(&message.header); part != nullptr;
       part = CMSG_NXTHDR(&message.header, part)) {
    if (part->cmsg_type == SCM_CREDENTIALS) {
      std::memcpy(&credentials, CMSG_DATA(part), sizeof credentials);
    } else if (part->cmsg_type == SCM_RIGHTS) {
      std::vector<int> numbers((part->cmsg_len - CMSG_LEN(0)) / sizeof(int));
      std::memcpy(numbers.data(), CMSG_DATA(part), numbers.size() * sizeof(int));
      for (const int number : numbers) files.emplace_back(number);
    }
  }

  const auto peer = std::find(addresses_.begin(), addresses_.end(), sender.name());
  if (peer == addresses_.end()) return true;  // a stranger
  const auto rank = static_cast<int>(peer - addresses_.begin());
  if (credentials.uid != getuid()) {
    throw Error(cat(members_.describe(rank), " runs as another user, so memory is not shared"));
  }
  if (files.empty() || (message.header.msg_flags & MSG_CTRUNC) != 0) {
    throw Error(cat(members_.describe(members_.rank),
                    " is out of file descriptors. Raise the limit with `ulimit -n`."));
  }
  views[rank] = map_segment(Segment(std::move(files)), bytes);
  return true;
}

}  // namespace brigade::shm
