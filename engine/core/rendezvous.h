// How ranks talk before they have a transport.
#pragma once

#include <brigade/communicator.h>

#include <memory>
#include <string>
#include <vector>

#include "core/membership.h"

namespace brigade {

class Rendezvous {
 public:
  virtual ~Rendezvous() = default;
  // Every rank's text, in rank order. Collective.
  virtual std::vector<std::string> all_gather(const std::string& mine) = 0;
};

// The start of a TimeoutError. `missing` may be empty, if that is not known.
std::string describe_absence(const Membership& members, std::span<const int> missing);

// Rank 0 collects the texts and publishes them under one key, so each rank makes a constant number
// of requests and rank 0 a linear one.
std::unique_ptr<Rendezvous> store_rendezvous(std::shared_ptr<Store> store, Membership members);

}  // namespace brigade
