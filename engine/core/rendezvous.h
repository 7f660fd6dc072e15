// How ranks talk before they have a transport.
//
// It is for one thread at a time. A rank that does not come is a TimeoutError or a PeerError, after
// which it cannot be used.
#pragma once

#include <brigade/communicator.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "core/membership.h"

namespace brigade {

class Rendezvous {
 public:
  virtual ~Rendezvous() = default;
  // Makes an answer for each rank out of every rank's text. It must not throw.
  using Decide = std::function<std::vector<std::string>(std::span<const std::string>)>;
  // Collective. Returns this rank's answer. Through a store only rank 0 decides.
  virtual std::string consult(const std::string& mine, const Decide& decide) = 0;
  // Collective. Every rank's text, in rank order.
  virtual std::vector<std::string> all_gather(const std::string& mine);
};

// Every rank's text, by two all-gathers of equal blocks: the sizes, and then the padded texts.
// `all_gather` is given the size of a block, and works in place on `blocks`.
std::vector<std::string> all_gather_texts(const Membership& members, const std::string& mine,
                                          std::string& blocks,
                                          const std::function<void(std::size_t)>& all_gather);

// The start of a TimeoutError. `missing` may be empty, if that is not known.
std::string describe_absence(const Membership& members, std::span<const int> missing);

// Rank 0 collects the texts and publishes the result, so each rank makes a constant number of
// requests and rank 0 a linear one. The store may hold the keys of earlier runs.
std::unique_ptr<Rendezvous> store_rendezvous(std::shared_ptr<Store> store, Membership members);

}  // namespace brigade
