// Which ranks of a group share a host.
#pragma once

#include <vector>

namespace brigade {

struct Topology {
  std::vector<std::vector<int>> hosts;  // the ranks of each, ascending
  int ranks = 0;
  int host = 0;   // this rank's
  int place = 0;  // of this rank within its host
  int rails = 1;  // the size of the smallest host: see hierarchical/schedule.h

  int host_count() const { return static_cast<int>(hosts.size()); }
  const std::vector<int>& neighbours() const { return hosts[host]; }
  bool all_alone() const { return host_count() == ranks; }
};

}  // namespace brigade
