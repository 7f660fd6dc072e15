// Which ranks are on which host. Rank 0 works that out, and tells each rank only its own part.
//
// Plain values and pure functions.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "core/environment.h"
#include "core/membership.h"

namespace brigade::shm {

// What each rank says of itself at the start.
struct PeerInfo {
  std::string transport;
  std::string host;
  std::string boot;       // tells apart machines with one name
  std::string enclosure;  // its user and network namespace: memory is handed over only within one
  std::string address;    // of its FdExchange; empty if it has none
  std::string channel;    // that of a host's first rank becomes the channel's number there
  std::string cores;      // its affinity mask

  std::string encode() const;
  static PeerInfo decode(const std::string& text);
};

struct Placement {
  int hosts = 1;
  // The size of the smallest host. Rail l is the l-th rank of every host.
  int rails = 1;
  bool all_alone = false;         // no host has two ranks
  std::vector<int> neighbours{};  // the ranks of this host, ascending
  std::vector<PeerInfo> peers{};  // theirs
  std::vector<int> rail{};        // in the order of the hosts; empty if this rank is in none
  // Why ranks of one machine count as different hosts, if any do.
  std::string division{};

  // Throws the error that rank 0 found in the peers, if it found one.
  static Placement decode(const std::string& text);
};

// An encoded Placement for each encoded PeerInfo. Together they grow with the ranks times the size
// of a host, as long as the launcher has dealt the ranks out in blocks or in turn.
std::vector<std::string> place_ranks(const Membership& members, std::span<const std::string> texts);

}  // namespace brigade::shm
